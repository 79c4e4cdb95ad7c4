"""Running jobs in parallel, past failures and past workers that die."""

from __future__ import annotations

import errno
import gc
import multiprocessing
import os
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from filelock import FileLock, Timeout
from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky.process_executor import TerminatedWorkerError
from tqdm.auto import tqdm

Progress = Callable[[], Any]


class Job(NamedTuple):
    """``work`` does what is still missing, and calls its argument for each unit."""

    name: str
    units: int
    lock: Path  # held meanwhile, so that other commands leave this job alone
    work: Callable[[Progress], None]


class _Attempt(NamedTuple):
    name: str
    failure: str = ""
    was_busy: bool = False


def one_line(error: BaseException) -> str:
    """The error's message, with its type unless it is one that explains itself."""
    kind = (
        "" if isinstance(error, (ValueError, OSError)) else f"{type(error).__name__}: "
    )
    return kind + " ".join(str(error).split())


def execute(
    jobs: Sequence[Job], workers: int, unit: str, progress: bool
) -> dict[str, str]:
    """Run the jobs, and return the cause for each that failed, by name.

    Jobs that another command is running are left to the end, and then waited for.
    """
    by_name, failures = {job.name: job for job in jobs}, {}
    total, done = sum(job.units for job in jobs), 0
    hidden = not (jobs and progress)
    with tqdm(total=total, unit=unit, disable=hidden, mininterval=0.5) as bar:
        for wait in False, True:
            busy = []
            for attempt in _attempts(jobs, workers, wait, bar.update):
                if attempt.was_busy:
                    busy.append(by_name[attempt.name])
                    continue
                done += by_name[attempt.name].units
                bar.update(max(0, done - bar.n))
                if attempt.failure:
                    failures[attempt.name] = attempt.failure
            jobs = busy
    return failures


def _attempts(
    jobs: Sequence[Job], workers: int, wait: bool, on_unit: Progress
) -> Iterator[_Attempt]:
    if workers == 1 or len(jobs) < 2:
        yield from (_attempt(job, wait, on_unit) for job in jobs)
        return
    call = uuid.uuid4()  # new workers, since old ones have old modules
    start_method = multiprocessing.get_start_method()
    left = {job.name: job for job in jobs}
    suspects = 0  # a death ends all workers: those jobs are then tried one at a time
    while left:
        batch = list(left.values())[: 1 if suspects else None]
        try:
            with parallel_config(
                "loky",
                initializer=_start_worker,
                initargs=(os.getpid(), call, start_method),
            ):
                run = Parallel(workers, return_as="generator_unordered", batch_size=1)
                for attempt in run(
                    delayed(_attempt)(job, wait, _nothing) for job in batch
                ):
                    del left[attempt.name]
                    yield attempt
            suspects = max(0, suspects - 1)
        except TerminatedWorkerError:
            if suspects:
                del left[batch[0].name]
                yield _Attempt(batch[0].name, "its process died, perhaps out of memory")
            suspects = suspects - 1 if suspects else workers


def _attempt(job: Job, wait: bool, on_unit: Progress) -> _Attempt:
    try:
        with _locked(job.lock, wait), quiet_work():
            job.work(on_unit)
    except Timeout:
        return _Attempt(job.name, was_busy=True)
    except Exception as error:  # one failed run must not cost the others
        return _Attempt(job.name, one_line(error))
    return _Attempt(job.name)


@contextmanager
def quiet_work() -> Iterator[None]:
    """Around one job, wherever it runs."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "no QP solver|No loggers specified")
            yield
    finally:
        gc.collect()  # streams are cyclic, and each run has its own copy of the data


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    """Where the file system has no locks, each command trains what it finds missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, timeout=-1 if wait else 0, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    try:
        yield
    finally:
        lock.release()


def _nothing() -> None:
    pass


def _start_worker(parent_id: int, call: uuid.UUID, start_method: str) -> None:
    """Set up a worker, which ends when the command has ended, however that did.

    :param start_method: the command's own, for the processes of a ``DataLoader``.
    """
    multiprocessing.set_start_method(start_method, force=True)

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):  # on Windows, getppid() never changes
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
