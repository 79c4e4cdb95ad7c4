"""The engine of ``compare`` and ``rwalk-bench``: train what a folder lacks."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

from ..results.collection import Results
from ..results.files import new_result, with_reference
from .store import Store
from .workers import Job, Progress, execute


class Training(NamedTuple):
    """One training, which may give several rows.

    ``run`` takes the rows' configurations, the path for its checkpoint and a function
    to call at each unit of progress. For each row it returns the keyword arguments
    ``accuracy`` and ``seconds`` of ``new_result``.
    """

    stem: str
    units: int
    run: Callable[..., list[dict[str, Any]]]


class Reference(NamedTuple):
    """The joint models for a row's intransigence. ``run`` takes a progress function."""

    stem: str
    config: dict[str, Any]
    units: int
    last_only: bool
    run: Callable[[Progress], Sequence[float | None]]

    def is_complete(self, values: Sequence[float | None]) -> bool:
        return None not in values[-1 if self.last_only else 0 :]


class Row(NamedTuple):
    """One result file to be."""

    stem: str
    name: str
    config: dict[str, Any]
    training: Training
    reference: Reference | None


def sweep(
    rows: Sequence[Row],
    store: Store,
    workers: int = 1,
    unit: str = "step",
    progress: bool = True,
) -> Results:
    """Make sure that ``store`` has the result of each row, with its reference."""
    unreadable: dict[str, str] = {}  # such a file stays as it is

    def read(reader: Callable[..., Any], entry: Row | Reference) -> Any:
        try:
            return reader(entry.stem, entry.config)
        except ValueError as error:
            unreadable[entry.stem] = str(error)

    reused = {row.stem for row in rows if read(store.result, row)}
    shared = defaultdict(list)
    for row in rows:
        if row.stem not in reused and row.stem not in unreadable:
            shared[row.training.stem].append(row)
    jobs = [
        Job(
            stem,
            group[0].training.units,
            store.lock(stem),
            partial(_train, group, store),
        )
        for stem, group in shared.items()
    ]
    references = {row.reference.stem: row.reference for row in rows if row.reference}
    for stem, reference in references.items():
        cached = read(store.reference, reference)
        if cached and not reference.is_complete(cached):
            work = partial(_train_reference, reference, store)
            jobs.append(Job(stem, reference.units, store.lock(stem), work))
    failures = execute(jobs, workers, unit, progress)

    results = Results()
    for row in rows:
        result = read(store.result, row)
        values = read(store.reference, row.reference) if row.reference else None
        if result and row.reference and values and values[-1] is not None:
            is_same = result["reference_config"] == row.reference.config
            if not is_same or values.count(None) < result["reference"].count(None):
                result = with_reference(result, values, row.reference.config)
                store.save_result(row.stem, result)
        if result:
            results.append(result)
            results.reused += [result] if row.stem in reused else []
    results.failures = [*unreadable.values(), *failures]
    return results


def _train(rows: Sequence[Row], store: Store, on_unit: Progress) -> None:
    # Another command may have done some since this job was planned.
    rows = [row for row in rows if not store.result(row.stem, row.config)]
    if rows:
        training = rows[0].training
        configs = [row.config for row in rows]
        outcomes = training.run(configs, store.checkpoint(training.stem), on_unit)
        for row, outcome in zip(rows, outcomes):
            store.save_result(row.stem, new_result(row.name, row.config, **outcome))
        store.drop_checkpoint(training.stem)


def _train_reference(reference: Reference, store: Store, on_unit: Progress) -> None:
    if not reference.is_complete(store.reference(reference.stem, reference.config)):
        values = list(reference.run(on_unit))
        store.save_reference(reference.stem, reference.config, values)
