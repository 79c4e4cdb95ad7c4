"""Running jobs under locks, so that several commands can share one folder's work."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from .plan import Progress
from .workers import Workers, one_line

_BAR = "{l_bar}{bar}| {n:.1f}/{total:.0f} tasks [{elapsed}<{remaining}]"
_SECONDS_BETWEEN_TRIES = 0.2  # of a lock that another command holds


class Job(NamedTuple):
    """``work`` trains what is still missing on one of the workers, and saves it."""

    name: str
    tasks: int
    lock: Path
    work: Callable[[Workers, Progress], None]


def execute(jobs: Sequence[Job], workers: Workers, progress: bool) -> dict[str, str]:
    """Run the jobs, and return the cause of each failure, by the job's name.

    Jobs that another command is running are left to the end, and then waited for.
    """
    if len(jobs) == 1 and not workers.is_remote:
        workers = Workers()  # which need not start
    failures: dict[str, str] = {}

    def is_busy_or_else_run(job: Job) -> bool:
        reported = 0.0

        def report(share: float) -> None:
            nonlocal reported
            share = min(share, job.tasks - reported, bar.total - bar.n)
            reported += share
            bar.update(share)

        try:
            with _locked(job.lock):
                job.work(workers, report)
        except Timeout:
            return True
        except Exception as error:  # one failed run must not cost the others
            failures[job.name] = one_line(error)
        report(job.tasks)
        return False

    total, is_hidden = sum(job.tasks for job in jobs), not (jobs and progress)
    bar = tqdm(total=total, bar_format=_BAR, disable=is_hidden, mininterval=0.5)
    threads = ThreadPoolExecutor(workers.count)
    map_jobs = threads.map if workers.count > 1 else map
    waiting = list(jobs)
    try:
        while waiting:
            are_busy = list(map_jobs(is_busy_or_else_run, waiting))
            waiting = [job for job, is_busy in zip(waiting, are_busy) if is_busy]
            if waiting:
                time.sleep(_SECONDS_BETWEEN_TRIES)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        bar.close()
    return {job.name: failures[job.name] for job in jobs if job.name in failures}


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold the lock, or raise ``Timeout``. Without locks, each command trains alone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    try:
        yield
    finally:
        lock.release()
