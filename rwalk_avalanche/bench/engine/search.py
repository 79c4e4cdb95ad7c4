"""Choosing each row's settings by the same search, with Optuna's ask and tell.

A space that has no more points than there are trials is tried whole. Otherwise half
of the trials are random, and the others come from Optuna's TPE, two at a time. So the
trials depend on their scores alone, and not on how many run at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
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
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import Trial, TrialState

from ...results.collection import Results
from ...results.files import Settings, file_stem
from .plan import Row, Run, Space

_AT_A_TIME = 2
_EDGE = 0.05  # of a range: a choice this near to an end is marked
_MOST_REPEATS = 100  # proposals in a row that have been tried, before a search ends
_FAILED = -1.0  # the score of a trial that has no accuracy


class Choice(NamedTuple):
    """The best trial's settings, and what a result file says of the search."""

    settings: Settings
    record: Settings


def log_range(low: float, high: float) -> BaseDistribution:
    """Make a range on a logarithmic scale, of whole numbers if its ends are."""
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, log=True)
    return FloatDistribution(low, high, log=True)


def checked_space(name: str, space: Space) -> Space:
    """Give each setting a range, or a plain list with its numbers in order."""
    if not isinstance(space, Mapping):
        raise ValueError(f"the search of {name!r} must be a mapping from names")
    checked = {}
    for key, given in space.items():
        is_choice = isinstance(given, CategoricalDistribution)
        values = _without_arrays(given.choices if is_choice else given)
        if isinstance(values, (list, tuple, range)) and len(values):
            distinct = list({repr(value): value for value in values}.values())
            values = sorted(distinct) if _are_numbers(distinct) else distinct
        elif not isinstance(values, BaseDistribution):
            raise ValueError(
                f"the search of {name!r} needs a list of values or one of Optuna's "
                f"distributions for {key!r}, got {values!r}"
            )
        checked[key] = values
    return checked


def _without_arrays(values: Any) -> Any:
    """Turn the arrays and scalars of NumPy, torch or pandas into Python's values."""
    if isinstance(values, (list, tuple)):
        return type(values)(map(_without_arrays, values))
    return values.tolist() if hasattr(values, "tolist") else values


def _are_numbers(values: Sequence[object]) -> bool:
    return all(isinstance(v, Real) and not isinstance(v, bool) for v in values)


class _Search:
    """One row's search. Optuna draws from a list by index, which keeps its order."""

    def __init__(self, row: Row, trials: int) -> None:
        self.row, self._trials = row, trials
        self._space = checked_space(row.name, row.space or {})
        self._random_trials = math.ceil(trials / 2)
        self._tpe = TPESampler(n_startup_trials=self._random_trials, seed=0)
        self._study = optuna.create_study(direction="maximize", sampler=self._tpe)
        self._asked: list[Settings] = []
        self._scores: list[float] = []
        self._distributions = {
            key: self._distribution(values) for key, values in self._space.items()
        }
        lengths = [len(v) for v in self._space.values() if isinstance(v, list)]
        if len(lengths) == len(self._space) and math.prod(lengths) <= trials:
            self._trials = self._random_trials = math.prod(lengths)
            for indices in product(*map(range, lengths)):
                self._study.enqueue_trial(dict(zip(self._space, indices)))

    @staticmethod
    def _distribution(values: list[object] | BaseDistribution) -> BaseDistribution:
        if not isinstance(values, list):
            return values
        if _are_numbers(values):
            return IntDistribution(0, len(values) - 1)
        return CategoricalDistribution(range(len(values)))

    def ask(self) -> list[tuple[Trial, Settings]]:
        """Propose the next round's trials, or none at the end."""
        wanted = _AT_A_TIME if self._asked else self._random_trials
        count = min(wanted, self._trials - len(self._asked))
        return list(filter(None, (self._new_trial() for _ in range(count))))

    def _new_trial(self) -> tuple[Trial, Settings] | None:
        study = self._study
        for repeats in range(_MOST_REPEATS):
            # TPE returns to its best points. In a small space, chance finds new ones.
            is_stuck = repeats >= _AT_A_TIME
            study.sampler = RandomSampler(len(study.trials)) if is_stuck else self._tpe
            trial = study.ask(self._distributions)
            settings = {key: self._value(key, trial.params[key]) for key in self._space}
            if repr(settings) not in map(repr, self._asked):
                self._asked.append(settings)
                return trial, settings
            study.tell(trial, state=TrialState.FAIL)
        return None

    def _value(self, key: str, drawn: Any) -> object:
        """Read a draw. A real number is cut to three digits, which a table can show."""
        values = self._space[key]
        if isinstance(values, FloatDistribution):
            short = float(f"{drawn:.3g}" if values.step is None else f"{drawn:.12g}")
            return min(max(short, values.low), values.high)
        return values[drawn] if isinstance(values, list) else drawn

    def tell(self, trial: Trial, score: float) -> None:
        """Note the score of the earliest trial that has none."""
        self._scores.append(score)
        self._study.tell(trial, score)

    def choice(self) -> Choice | None:
        """Give the best settings: of equal scores, those tried first."""
        score = max(self._scores)
        if score == _FAILED:
            return None
        settings = self._asked[self._scores.index(score)]
        record = {
            "trials": len(self._scores),
            "failed": self._scores.count(_FAILED),
            "searched": list(settings),
            "at_edge": [
                key for key in settings if self._is_at_edge(key, settings[key])
            ],
            "validation_accuracy": score,
        }
        return Choice(settings, record)

    def _is_at_edge(self, key: str, value: Any) -> bool:
        values = self._space[key]
        if isinstance(values, list):
            has_ends = len(values) > 1 and _are_numbers(values)
            return has_ends and value in (values[0], values[-1])
        scale = math.log if values.log else float
        low, high, chosen = map(scale, (values.low, values.high, value))
        return high > low and min(chosen - low, high - chosen) <= _EDGE * (high - low)


def choose(
    rows: Sequence[Row], trials: int, train: Callable[[list[Run]], Results]
) -> tuple[list[Choice | None], Results]:
    """Give each row's choice, or None if all its trials failed, and all the trials.

    :param train: gives the results of a round's runs.
    """
    finished, begun = Results(), set[str]()
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        searches = [_Search(row, trials) for row in rows]
        while asked := [
            (search, trial, search.row.trial(settings))
            for search in searches
            for trial, settings in search.ask()
        ]:
            runs = {run.stem: run for _, _, planned in asked for run in planned}
            finished.add(train([runs[stem] for stem in runs if stem not in begun]))
            begun.update(runs)
            accuracies = {
                file_stem(r["config"]): r["average_accuracy"] for r in finished
            }
            for search, trial, planned in asked:
                found = [accuracies[r.stem] for r in planned if r.stem in accuracies]
                search.tell(
                    trial, fmean(found) if len(found) == len(planned) else _FAILED
                )
    finally:
        optuna.logging.set_verbosity(verbosity)
    return [search.choice() for search in searches], finished
