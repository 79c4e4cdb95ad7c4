"""Choosing each row's settings by the same search, on Optuna.

A space that has no more points than there are trials is tried whole. Otherwise half
of the trials are random, and the others come from Optuna's TPE, two at a time. So the
trials depend on their scores alone, and not on how many run at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from ..results.collection import Results
from .sweep import PlannedRun

Settings = dict[str, Any]
Space = Mapping[str, Any]  # a list of values, or a distribution, for each setting

_AT_A_TIME = 2
_EDGE = 0.05  # of a range: a choice this near to an end is marked
_MOST_REPEATS = 100  # proposals in a row that have been tried, before a search ends


class Search(NamedTuple):
    """``plan`` gives the validation runs of one trial, whose mean accuracy counts."""

    name: str
    space: Space
    plan: Callable[[Settings], list[PlannedRun]]


class Choice(NamedTuple):
    """The best trial's settings, and what a result file says of the search."""

    settings: Settings
    record: dict[str, Any]


def checked_space(name: str, space: Any) -> Space:
    """Turn arrays into plain lists, and refuse what the search cannot draw from."""
    if not isinstance(space, Mapping):
        raise ValueError(f"the search of {name!r} must be a mapping from names")
    checked = {key: _without_arrays(values) for key, values in space.items()}
    for key, values in checked.items():
        is_list = isinstance(values, (list, tuple, range)) and len(values) > 0
        if not is_list and not isinstance(values, BaseDistribution):
            raise ValueError(
                f"the search of {name!r} needs a list of values or one of Optuna's "
                f"distributions for {key!r}, got {values!r}"
            )
    return checked


def _without_arrays(values: Any) -> Any:
    """Turn the arrays and scalars of NumPy, torch or pandas into Python's values."""
    if isinstance(values, (list, tuple)):
        return type(values)(map(_without_arrays, values))
    return values.tolist() if hasattr(values, "tolist") else values


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(v, Real) and not isinstance(v, bool) for v in values)


def _listed(values: Any) -> Any:
    """A finite set of values as a list, with numbers in order. A range stays."""
    if isinstance(values, CategoricalDistribution):
        values = values.choices
    if isinstance(values, BaseDistribution):
        return values
    distinct = list({repr(value): value for value in values}.values())
    return sorted(distinct) if _are_numbers(distinct) else distinct


def _distribution(values: Any) -> BaseDistribution:
    """A list is drawn from by index, which keeps the order of its numbers."""
    if not isinstance(values, list):
        return values
    if _are_numbers(values):
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))


def _is_at_edge(value: Any, values: Any) -> bool:
    if isinstance(values, list):
        return (
            len(values) > 1
            and _are_numbers(values)
            and value in values[:: len(values) - 1]
        )
    scale = math.log if values.log else float
    low, high, chosen = map(scale, (values.low, values.high, value))
    return high > low and min(chosen - low, high - chosen) <= _EDGE * (high - low)


class _Study:
    """One search under way. A trial that fails scores below any other."""

    def __init__(self, search: Search, trials: int) -> None:
        self.search, self._trials = search, trials
        self._space = {key: _listed(values) for key, values in search.space.items()}
        self._first_round = -(-trials // 2)
        sampler = optuna.samplers.TPESampler(n_startup_trials=self._first_round, seed=0)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._tried: dict[str, tuple[Settings, float]] = {}
        self._asked: dict[str, tuple[Settings, Any]] = {}

    def propose(self) -> list[Settings]:
        """The next round's trials, or none at the end."""
        sizes = [
            len(v) if isinstance(v, list) else math.inf for v in self._space.values()
        ]
        if math.prod(sizes) <= self._trials:
            grid = (
                dict(zip(self._space, own)) for own in product(*self._space.values())
            )
            self._asked = {
                repr(s): (s, None) for s in grid if repr(s) not in self._tried
            }
        else:
            wanted = _AT_A_TIME if self._tried else self._first_round
            for _ in range(min(wanted, self._trials - len(self._tried))):
                self._ask()
        return [settings for settings, _ in self._asked.values()]

    def _ask(self) -> None:
        distributions = {key: _distribution(own) for key, own in self._space.items()}
        for repeats in range(_MOST_REPEATS):
            # TPE returns to its best points. In a small space, chance finds new ones.
            sampler = self._study.sampler
            if repeats >= _AT_A_TIME:
                self._study.sampler = optuna.samplers.RandomSampler(
                    len(self._study.trials)
                )
            trial = self._study.ask(distributions)
            self._study.sampler = sampler
            settings = {key: self._value(key, own) for key, own in trial.params.items()}
            if repr(settings) not in {*self._tried, *self._asked}:
                self._asked[repr(settings)] = settings, trial
                return
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)

    def _value(self, key: str, drawn: Any) -> Any:
        """A real number is cut to three digits, which a table can show in full."""
        values = self._space[key]
        if isinstance(values, FloatDistribution):
            short = float(f"{drawn:.3g}" if values.step is None else f"{drawn:.12g}")
            return min(max(short, values.low), values.high)
        return values[drawn] if isinstance(values, list) else drawn

    def report(self, settings: Settings, accuracy: float | None) -> None:
        score = -1.0 if accuracy is None else accuracy
        _, trial = self._asked.pop(repr(settings))
        self._tried[repr(settings)] = settings, score
        if trial is not None:
            self._study.tell(trial, score)

    def choice(self) -> Choice | None:
        """Of equal scores, the one tried first wins."""
        settings, score = max(self._tried.values(), key=lambda pair: pair[1])
        record = {
            "trials": len(self._tried),
            "failed": sum(own < 0 for _, own in self._tried.values()),
            "searched": list(settings),
            "at_edge": [
                k for k, v in settings.items() if _is_at_edge(v, self._space[k])
            ],
            "validation_accuracy": score,
        }
        return Choice(settings, record) if score >= 0 else None


def choose(
    searches: Sequence[Search],
    trials: int,
    train: Callable[[list[PlannedRun]], Results],
) -> tuple[list[Choice | None], Results]:
    """Each search's choice, or None if all its trials failed, and all the trials.

    :param train: gives the results of a round's runs.
    """
    finished, known = Results(), set[str]()
    with _optuna_silenced():
        studies = [_Study(search, trials) for search in searches]
    while True:
        with _optuna_silenced():
            asked = [(study, own) for study in studies for own in study.propose()]
        if not asked:
            return [study.choice() for study in studies], finished
        plans = [study.search.plan(settings) for study, settings in asked]
        new = {run.stem: run for plan in plans for run in plan if run.stem not in known}
        known.update(new)
        finished.add(train(list(new.values())))
        for (study, settings), plan in zip(asked, plans):
            configs = [run.config for run in plan]
            found = [r["average_accuracy"] for r in finished if r["config"] in configs]
            with _optuna_silenced():
                study.report(
                    settings, fmean(found) if len(found) == len(plan) else None
                )


@contextmanager
def _optuna_silenced() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def no_choice(name: str, trials: Results) -> str:
    """The failure of a method that has no trial to choose."""
    own = [text for text in trials.failures if text.startswith(f"{name} failed: ")]
    return f"{name} failed in all its trials. {(own or trials.failures)[0]}"
