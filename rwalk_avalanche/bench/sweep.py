"""Running configurations: only what is missing, in parallel, past failures."""

from __future__ import annotations

import gc
import warnings
from collections import defaultdict
from functools import partial
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from joblib import Parallel, delayed
from tqdm.auto import tqdm

from .config import Config
from .data import Data
from .store import Store, new_result, with_reference


class _Job(NamedTuple):
    name: str
    steps: int
    work: Callable[[Data, Store, Callable[[], Any]], None]


class Outcome(NamedTuple):
    results: list[dict[str, Any]]
    failures: list[str]


def _train_rows(rows: Sequence[Config], data: Data, store: Store, on_step: Any) -> None:
    from .training import train  # torch loads only if there is something to train

    matrices, seconds = train(rows, data, store.checkpoint(rows[0]), on_step)
    for row, matrix in zip(rows, matrices):
        store.save_result(row, new_result(row, matrix, seconds))
    store.drop_checkpoint(rows[0])


def _train_joint(
    joint: Config, last_only: bool, data: Data, store: Store, on_step: Any
) -> None:
    from .training import train_references

    store.save_reference(joint, train_references(joint, data, last_only, on_step))


def _attempt(job: _Job, data: Data, store: Store, on_step: Any) -> tuple[int, str]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "no QP solver|No loggers specified")
            job.work(data, store, on_step)
    except Exception as error:  # one failed run must not cost the others
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        return job.steps, f"{job.name} failed: {kind}{' '.join(str(error).split())}"
    finally:
        gc.collect()  # streams are cyclic, and each run has its own copy of the data
    return job.steps, ""


def _execute(todo: Sequence[_Job], data: Data, store: Store, jobs: int) -> list[str]:
    total = sum(job.steps for job in todo)
    with tqdm(total=total, unit="step", disable=not todo, mininterval=0.5) as bar:
        parallel = jobs > 1 and len(todo) > 1
        on_step = _nothing if parallel else bar.update
        run = Parallel(jobs if parallel else 1, return_as="generator_unordered")
        failures, done = [], 0
        for steps, failure in run(
            delayed(_attempt)(job, data, store, on_step) for job in todo
        ):
            done += steps
            bar.update(max(0, done - bar.n))
            failures += [failure] if failure else []
    return failures


def _nothing() -> None:
    pass


def sweep(
    rows: Mapping[Config, Config | None],
    data: Data,
    store: Store,
    jobs: int = 1,
    last_only: bool = True,
) -> Outcome:
    """Make sure that ``store`` has the result of each row.

    :param rows: each row's configuration, with that of its reference model or None.
    :param last_only: whether only the last task needs a reference.
    """
    failures: list[str] = []
    unreadable = set()

    def read(reader: Callable[[Config], Any], config: Config) -> Any:
        try:
            return None if config in unreadable else reader(config)
        except ValueError as error:  # the file stays as it is
            failures.append(str(error))
            unreadable.add(config)

    shared = defaultdict(list)
    for row in rows:
        if read(store.result, row) is None and row not in unreadable:
            shared[row.training].append(row)
    todo = [
        _Job(group[0].stem, config.steps * config.tasks, partial(_train_rows, group))
        for config, group in shared.items()
    ]
    for joint in dict.fromkeys(filter(None, rows.values())):
        cached = read(store.reference, joint)
        counts = range(1, joint.tasks + 1)[-1 if last_only else 0 :]
        if cached and any(cached[k - 1] is None for k in counts):
            work = partial(_train_joint, joint, last_only)
            todo.append(_Job(joint.stem, joint.steps * sum(counts), work))
    failures += _execute(todo, data, store, jobs)

    results = []
    for row, reference in rows.items():
        result = read(store.result, row)
        values = read(store.reference, reference) if reference else None
        if result and reference and values and values[-1] is not None:
            known = result["reference"] or [None] * (row.tasks + 1)
            if values.count(None) < known.count(None):
                result = with_reference(result, reference, values)
                store.save_result(row, result)
        results += [result] if result else []
    return Outcome(results, failures)
