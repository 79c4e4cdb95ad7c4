"""The engine of ``compare`` and ``rwalk-bench``: train runs into a folder."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ..results.collection import Results, could_have_reused
from ..results.files import new_result, with_reference
from .cluster import Cluster, RemoteJob
from .store import Store
from .workers import Job, Progress, execute


class Training(NamedTuple):
    """One training, which may give several rows.

    ``run`` takes ``data``, the rows' configurations, the path for its checkpoint and a
    function to call at each unit of progress. For each row it returns keyword arguments
    of ``new_result``, with ``accuracy`` and ``seconds``.
    """

    stem: str
    units: int
    run: Callable[..., list[dict[str, Any]]]
    data: Any  # that many runs share, and that a cluster's worker gets once
    method: str = ""  # for messages, where the stem does not spell it


class Reference(NamedTuple):
    """The joint models for a row's intransigence.

    ``run`` takes ``data`` and a progress function.
    """

    stem: str
    config: dict[str, Any]
    units: int
    last_only: bool
    run: Callable[[Any, Progress], Sequence[float | None]]
    data: Any

    def is_complete(self, values: Sequence[float | None]) -> bool:
        return None not in values[-1 if self.last_only else 0 :]


class PlannedRun(NamedTuple):
    """One result file to be.

    :ivar data: a digest of the seed's own data, where ``config`` does not fix it.
    :ivar search: the record of the search that chose its settings.
    """

    stem: str
    name: str
    config: dict[str, Any]
    training: Training
    reference: Reference | None
    data: str = ""
    search: dict[str, Any] | None = None


def sweep(
    runs: Sequence[PlannedRun],
    store: Store,
    workers: int | Cluster = 1,
    *,
    resume: bool = True,
    unit: str = "step",
    progress: bool = True,
) -> Results:
    """Make sure that ``store`` has the result of each run, with its reference.

    :param resume: whether stored results and references stand, or are trained again.
        Those are then set aside first, so that an interrupted call leaves no mixture.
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
    joints = []
    for joint in {r.reference.stem: r.reference for r in runs if r.reference}.values():
        cached = read(_stored_reference, joint)
        if cached and not (resume and joint.is_complete(cached)):
            joints.append(joint)
    groups = list(shared.values())
    if not resume:
        for stem in [*stored, *(joint.stem for joint in joints)]:
            store.set_aside(stem)
    if isinstance(workers, Cluster):
        failures = workers.execute(_remote_jobs(groups, joints, store), unit, progress)
    else:
        failures = execute(
            _jobs(groups, joints, store, resume), workers, unit, progress
        )

    results = Results()
    for run in runs:
        result = read(_stored_result, run)
        if not result:
            continue
        if run.reference:
            values = read(_stored_reference, run.reference)
            result = _add_reference(run.stem, result, run.reference, values, store)
        if run.search and run.search != result.get("search"):
            store.save_result(run.stem, result := {**result, "search": run.search})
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
    stem: str, result: dict[str, Any], reference: Reference, values: Any, store: Store
) -> dict[str, Any]:
    """Give a stored result these values, unless it has them all."""
    if not values or values[-1] is None:
        return result
    if result["reference_config"] == reference.config:
        pairs = zip(values, result["reference"])
        if all(new in (None, old) for new, old in pairs):
            return result
    result = with_reference(result, values, reference.config)
    store.save_result(stem, result)
    return result


def _jobs(
    groups: list[list[PlannedRun]], joints: list[Reference], store: Store, resume: bool
) -> list[Job]:
    """On this machine, whoever trains a run has its lock, and saves it."""
    work: list[tuple[Any, Any]] = [
        *((runs[0].training, partial(_train, runs, store, resume)) for runs in groups),
        *((own, partial(_train_reference, own, store, resume)) for own in joints),
    ]
    return [Job(own.stem, own.units, store.lock(own.stem), do) for own, do in work]


def _remote_jobs(
    groups: list[list[PlannedRun]], joints: list[Reference], store: Store
) -> list[RemoteJob]:
    jobs = []
    for runs in groups:
        own = runs[0].training
        compute = partial(_train_remotely, own.run, [run.config for run in runs])
        jobs.append(
            RemoteJob(
                own.stem, own.units, own.data, compute, partial(_save, runs, store)
            )
        )
    for joint in joints:
        compute = partial(_train_reference_remotely, joint.run)
        save = partial(_save_reference, joint, store)
        jobs.append(RemoteJob(joint.stem, joint.units, joint.data, compute, save))
    return jobs


def _train(
    runs: Sequence[PlannedRun], store: Store, resume: bool, on_unit: Progress
) -> None:
    # Another command may have done some since this job was planned.
    runs = [run for run in runs if not (resume and _stored_result(store, run))]
    if runs:
        own, configs = runs[0].training, [run.config for run in runs]
        _save(
            runs, store, own.run(own.data, configs, store.checkpoint(own.stem), on_unit)
        )


def _train_remotely(run: Callable[..., Any], configs: Any, data: Any) -> Any:
    with TemporaryDirectory() as folder:
        return run(data, configs, Path(folder) / "checkpoint.pt", lambda: None)


def _save(runs: Sequence[PlannedRun], store: Store, outcomes: Sequence[Any]) -> None:
    for run, outcome in zip(runs, outcomes):
        data: Any = {"seed_data_sha256": run.data} if run.data else {}
        store.set_aside(run.stem)
        store.save_result(run.stem, new_result(run.name, run.config, **outcome, **data))
    store.drop_checkpoint(runs[0].training.stem)


def _train_reference(
    reference: Reference, store: Store, resume: bool, on_unit: Progress
) -> None:
    if not (resume and reference.is_complete(_stored_reference(store, reference))):
        _save_reference(reference, store, reference.run(reference.data, on_unit))


def _train_reference_remotely(run: Callable[..., Any], data: Any) -> list[Any]:
    return list(run(data, lambda: None))


def _save_reference(
    reference: Reference, store: Store, values: Sequence[float | None]
) -> None:
    """Save it, and put it in the results that have an earlier training of it."""
    store.save_reference(reference.stem, reference.config, list(values))
    for stem, result in store.results():
        if result["reference_config"] == reference.config:
            _add_reference(stem, result, reference, list(values), store)
