"""``rwalk-bench --search``: each row's search, and then its runs."""

from __future__ import annotations

import warnings
from argparse import Namespace
from functools import partial
from typing import Any

from optuna.distributions import FloatDistribution, IntDistribution

from ..results.collection import Results
from .cluster import Cluster
from .data import Data
from .grid import Row, planned, rows_of
from .recipes import settings_of
from .search import Search, Settings, choose, no_choice
from .store import Store
from .sweep import PlannedRun, sweep

_TRIALS, _SEEDS = 12, [100]
_FACTORS = {"strength": (0.01, 0.1, 1, 10, 100), "lr": (0.1, 0.3, 1, 3, 10)}


def search_and_train(
    args: Namespace, data: Data, store: Store, workers: int | Cluster
) -> Results:
    """The results at each row's best settings on the validation split."""
    if args.validation:
        raise ValueError(
            "--search chooses on the validation split: leave out --validation"
        )
    rows, seeds = rows_of(args, data), list(dict.fromkeys(args.search_seeds or _SEEDS))
    searches = [
        Search(_name(row), _space(args, row), partial(_trial, row, data, seeds))
        for row in rows
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* leave a task with one class")  # said once
        train = partial(sweep, store=store.trials(), workers=workers)
        choices, tried = choose(searches, args.trials or _TRIALS, train)
        runs = {}
        for seed in args.seeds:
            for row, choice in zip(rows, choices):
                if choice:
                    run = planned(
                        row, data, seed, args.intransigence, **choice.settings
                    )
                    runs[run.stem] = run._replace(search=_as_in_files(choice.record))
    results = sweep(list(runs.values()), store, workers)
    failed = (search for search, choice in zip(searches, choices) if not choice)
    results.failures[:0] = [no_choice(search.name, tried) for search in failed]
    results.trials = tried
    return results


def _name(row: Row) -> str:
    return f"{row.config(0).name}, {row.head}-head"


def _space(args: Namespace, row: Row) -> dict[str, Any]:
    """Of the settings to search, those that the row's method has."""
    config = row.config(0)
    free = [key for key in settings_of(config) if row.options.get(key) is None]
    if not args.search:
        return {
            key: [float(f"{getattr(config, key) * factor:.3g}") for factor in factors]
            for key, factors in _FACTORS.items()
            if key in free
        }
    for key, _ in args.search:
        if row.options.get(key) is not None:
            flag = _name_in_files(key).replace("_", "-")
            raise ValueError(f"--{flag} fixes a setting that --search is to choose")
    return {key: _as_range(values) for key, values in args.search if key in free}


def _as_range(values: Any) -> Any:
    if isinstance(values, list):
        return values
    kind = IntDistribution if isinstance(values[0], int) else FloatDistribution
    return kind(values[0], values[1], log=True)


def _trial(
    row: Row, data: Data, seeds: list[int], chosen: Settings
) -> list[PlannedRun]:
    return [planned(row, data, seed, None, validation=True, **chosen) for seed in seeds]


def _name_in_files(key: str) -> str:
    return "lambda" if key == "strength" else key


def _as_in_files(record: dict[str, Any]) -> dict[str, Any]:
    lists = {
        key: [*map(_name_in_files, record[key])] for key in ("searched", "at_edge")
    }
    return {**record, **lists}
