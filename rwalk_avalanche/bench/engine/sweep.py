"""Making sure that a folder has the result of each run, with its reference."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...results.collection import Results
from ...results.files import Result, new_result, with_reference
from .jobs import Job, execute
from .plan import Accuracies, Progress, Reference, Run
from .store import Store
from .workers import Workers


def sweep(
    runs: Sequence[Run], store: Store, workers: Workers, progress: bool
) -> Results:
    """Train the runs and references that ``store`` lacks, and read all the results.

    A file that cannot be read is a failure, and stays as it is.
    """
    results, reused = Results(), set()
    missing = defaultdict(list)  # by the stem of their training
    readable = []
    for run in runs:
        try:
            if store.result(run):
                reused.add(run.stem)
            else:
                missing[run.training.stem].append(run)
            readable.append(run)
        except ValueError as error:
            results.failures.append(str(error))

    jobs = [
        Job(
            stem, rows[0].training.tasks, store.lock(stem), partial(_train, rows, store)
        )
        for stem, rows in missing.items()
    ]
    references = {run.reference.stem: run.reference for run in runs if run.reference}
    for stem, reference in list(references.items()):
        try:
            if not reference.is_complete(store.reference(reference)):
                work = partial(_train_reference, reference, store)
                jobs.append(Job(stem, reference.tasks, store.lock(stem), work))
        except ValueError as error:
            results.failures.append(str(error))
            del references[stem]

    methods = {run.training.stem: run.training.method for run in runs}
    for stem, cause in execute(jobs, workers, progress).items():
        if methods.get(stem):
            results.failures.append(f"{methods[stem]} failed: {cause} ({stem})")
        else:
            results.failures.append(f"{stem} failed: {cause}")

    for run in readable:
        if not (stored := store.result(run)):
            continue
        result = stored
        if run.reference and run.reference.stem in references:
            result = _joined(result, run.reference, store.reference(run.reference))
        if run.search:
            result = {**result, "search": run.search}
        if result != stored:
            store.save_result(run.stem, result)
        results.append(result)
        if run.stem in reused:
            results.reused.append(result)
    return results


def _joined(result: Result, reference: Reference, values: Accuracies) -> Result:
    """Give a result the reference's values, unless it has them all already."""
    if values[-1] is None:
        return result
    if result["reference_config"] == reference.config:
        pairs = zip(values, result["reference"])
        if all(new in (None, old) for new, old in pairs):
            return result
    return with_reference(result, list(values), reference.config)


def _train(
    runs: Sequence[Run], store: Store, workers: Workers, report: Progress
) -> None:
    """Train for the runs that share a training, and save their results."""
    runs = [run for run in runs if not store.result(run)]  # another command's work
    if not runs:
        return
    training = runs[0].training
    scorings = [(run.config["head"], run.stream) for run in runs]
    checkpoint = None if workers.is_remote else store.checkpoint(training.stem)
    work = partial(_import_and_train, training.begin, scorings, checkpoint)
    for run, outcome in zip(runs, workers.call(work, training.data, report)):
        if run.seed_data:
            outcome["seed_data_sha256"] = run.seed_data
        store.set_aside(run.stem)  # a run on other data
        store.save_result(run.stem, new_result(run.name, run.config, **outcome))
    store.drop_checkpoint(training.stem)


def _import_and_train(*arguments: Any) -> list[dict[str, Any]]:
    from .training import train  # torch loads only where there is something to train

    return train(*arguments)


def _train_reference(
    reference: Reference, store: Store, workers: Workers, report: Progress
) -> None:
    """Train and save it, and put it in the results that had an earlier one."""
    if reference.is_complete(store.reference(reference)):  # another command's work
        return
    values = list(workers.call(reference.train, reference.data, report))
    store.save_reference(reference, values)
    for stem, result in store.results():
        if result["reference_config"] == reference.config:
            store.save_result(stem, _joined(result, reference, values))
