"""The engine's entry: search each row's settings, and then run its seeds."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING

from ...results.collection import Results, could_have_reused
from ...results.files import Settings
from .plan import Row, Run
from .store import Store
from .sweep import sweep
from .workers import Workers

if TYPE_CHECKING:
    from .search import Choice

DEFAULT_TRIALS: int = 12
DEFAULT_SEARCH_SEEDS: tuple[int, ...] = (100,)


def run_table(
    rows: Sequence[Row],
    store: Store,
    workers: Workers,
    *,
    trials: int = DEFAULT_TRIALS,
    resume: bool = True,
    progress: bool = True,
) -> Results:
    """Give the results of all rows, seed by seed. The workers are closed afterwards.

    :param resume: whether stored runs, trials and references stand. If not, they are
        set aside before any training, so that an interrupted call leaves no mixture.
    """
    searched = [row for row in rows if row.space is not None]
    reusable = 0
    if not resume:
        reusable = _set_aside(store, [(row.final({}), row.space or ()) for row in rows])
        if searched:
            trial_runs = [(row.trial({}), row.space or ()) for row in searched]
            _set_aside(store.trials(), trial_runs)
        if reusable and progress:
            print(could_have_reused(reusable), file=sys.stderr)

    with closing(workers):
        train = partial(sweep, workers=workers, progress=progress)
        choices: list[Choice | None] = []
        tried = None
        if searched:
            from .search import choose  # Optuna takes a second to load

            choices, tried = choose(
                searched, trials, lambda r: train(r, store.trials())
            )
        by_row, failures = [], []
        for row in rows:
            if row.space is None:
                by_row.append(row.final({}))
            elif choice := choices.pop(0):
                runs = row.final(choice.settings)
                by_row.append([run._replace(search=choice.record) for run in runs])
            elif tried is not None:
                failures.append(_no_choice(row.name, tried))
        by_seed = (run for runs in zip_longest(*by_row) for run in runs if run)
        results = train(list({run.stem: run for run in by_seed}.values()), store)
    results.failures[:0] = failures
    results.trials, results.reusable = tried, reusable
    return results


def _set_aside(store: Store, rows: Sequence[tuple[list[Run], Collection[str]]]) -> int:
    """Set aside what is stored of these runs, whatever a search chose for them.

    :param rows: each row's runs, and the settings that it searches.
    :return: the number of runs that had a result.
    """
    stored, count = dict(store.results()), 0

    def without(config: Settings, keys: Collection[str]) -> Settings:
        return {key: value for key, value in config.items() if key not in keys}

    for runs, searched in rows:
        for run in runs:
            found = {
                stem: result.get("seed_data_sha256", "")
                for stem, result in stored.items()
                if without(result["config"], searched) == run.config
            }
            count += run.seed_data in found.values()
            for stem in found:
                store.set_aside(stem)
            if run.reference:
                store.set_aside(run.reference.stem)
    return count


def _no_choice(name: str, trials: Results) -> str:
    """Word the failure of a row whose trials all failed."""
    causes = [text for text in trials.failures if text.startswith(f"{name} failed: ")]
    return f"{name} failed in all its trials. {(causes or trials.failures)[0]}"
