"""The engine of ``compare`` and ``rwalk-bench``: train runs into a folder."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..results.collection import Results, could_have_reused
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
    method: str = ""  # for messages, where the stem does not spell it


class Reference(NamedTuple):
    """The joint models for a row's intransigence. ``run`` takes a progress function."""

    stem: str
    config: dict[str, Any]
    units: int
    last_only: bool
    run: Callable[[Progress], Sequence[float | None]]

    def is_complete(self, values: Sequence[float | None]) -> bool:
        return None not in values[-1 if self.last_only else 0 :]


class PlannedRun(NamedTuple):
    """One result file to be.

    :ivar data: a digest of the seed's own data, where ``config`` does not fix it.
    """

    stem: str
    name: str
    config: dict[str, Any]
    training: Training
    reference: Reference | None
    data: str = ""


def sweep(
    runs: Sequence[PlannedRun],
    store: Store,
    workers: int = 1,
    *,
    resume: bool = True,
    unit: str = "step",
    progress: bool = True,
) -> Results:
    """Make sure that ``store`` has the result of each run, with its reference.

    :param resume: whether stored results and references stand, or are trained again.
    """
    unreadable: dict[str, str] = {}  # such a file stays as it is

    def read(reader: Callable[..., Any], entry: PlannedRun | Reference) -> Any:
        try:
            return reader(store, entry)
        except ValueError as error:
            unreadable[entry.stem] = str(error)

    stored = {run.stem for run in runs if read(_stored_result, run)}
    if stored and progress and not resume:
        print(could_have_reused(len(stored)), file=sys.stderr)
    reused = stored if resume else set()
    shared = defaultdict(list)
    for run in runs:
        if run.stem not in reused and run.stem not in unreadable:
            shared[run.training.stem].append(run)
    work = {
        stem: (group[0].training.units, partial(_train, group, store, resume))
        for stem, group in shared.items()
    }
    for stem, joint in {
        r.reference.stem: r.reference for r in runs if r.reference
    }.items():
        cached = read(_stored_reference, joint)
        if cached and not (resume and joint.is_complete(cached)):
            work[stem] = joint.units, partial(_train_reference, joint, store, resume)
    jobs = [
        Job(stem, units, store.lock(stem), do) for stem, (units, do) in work.items()
    ]
    failures = execute(jobs, workers, unit, progress)

    results, outdated = Results(), set() if resume else failures.keys()
    for run in runs:
        result = run.training.stem not in outdated and read(_stored_result, run)
        if not result:
            continue
        if run.reference and run.reference.stem not in outdated:
            values = read(_stored_reference, run.reference)
            result = _add_reference(result, values, run, store)
        results.append(result)
        results.reused += [result] if run.stem in reused else []
    results.reusable = len(stored - reused)
    methods = {run.training.stem: run.training.method for run in runs}
    results.failures = [*unreadable.values()]
    for stem, cause in failures.items():
        method = methods.get(stem)
        results.failures.append(
            f"{method} failed: {cause} ({stem})"
            if method
            else f"{stem} failed: {cause}"
        )
    return results


def _stored_result(store: Store, run: PlannedRun) -> dict[str, Any] | None:
    result = store.result(run.stem, run.config)
    return result if result and result.get("seed_data_sha256", "") == run.data else None


def _stored_reference(store: Store, reference: Reference) -> list[float | None]:
    return store.reference(reference.stem, reference.config)


def _add_reference(
    result: dict[str, Any], values: Any, run: PlannedRun, store: Store
) -> dict[str, Any]:
    if run.reference is None or not values or values[-1] is None:
        return result
    is_same = result["reference_config"] == run.reference.config
    if is_same and values.count(None) >= result["reference"].count(None):
        return result
    result = with_reference(result, values, run.reference.config)
    store.save_result(run.stem, result)
    return result


def _train(
    runs: Sequence[PlannedRun], store: Store, resume: bool, on_unit: Progress
) -> None:
    # Another command may have done some since this job was planned.
    runs = [run for run in runs if not (resume and _stored_result(store, run))]
    if runs:
        training = runs[0].training
        configs = [run.config for run in runs]
        outcomes = training.run(configs, store.checkpoint(training.stem), on_unit)
        for run, outcome in zip(runs, outcomes):
            data: Any = {"seed_data_sha256": run.data} if run.data else {}
            store.set_aside(run.stem)
            store.save_result(
                run.stem, new_result(run.name, run.config, **outcome, **data)
            )
        store.drop_checkpoint(training.stem)


def _train_reference(
    reference: Reference, store: Store, resume: bool, on_unit: Progress
) -> None:
    if not (resume and reference.is_complete(_stored_reference(store, reference))):
        values = list(reference.run(on_unit))
        if not resume:
            store.set_aside(reference.stem)
        store.save_reference(reference.stem, reference.config, values)
