"""Where a training runs: in this process, in others beside it, or on a Dask cluster."""

from __future__ import annotations

import gc
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar
from uuid import uuid4

import psutil
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor
from joblib.externals.loky.process_executor import TerminatedWorkerError
from joblib.parallel import get_active_backend

from .plan import Progress, SharedData

if TYPE_CHECKING:
    from distributed import Client, Future

Outcome = TypeVar("Outcome")
Work = Callable[[SharedData, Progress], Outcome]

_THREAD_LIMITS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"
_MOST_JOBS_ON_A_CLUSTER = 500  # each takes a thread and an open file in the caller
# Seeds belong to a process, so a worker with several threads trains one run at a time.
_ONE_RUN = threading.Lock()


def one_line(error: BaseException) -> str:
    """Give the error's message, with its type unless it explains itself."""
    message = " ".join(str(error).split())
    if isinstance(error, (ValueError, OSError)):
        return message
    return f"{type(error).__name__}: {message}"


class Workers:
    """This process alone.

    :ivar count: how many threads may be in :meth:`call` at a time.
    :ivar is_remote: whether the workers cannot reach the caller's folder.
    """

    count = 1
    is_remote = False

    def call(self, work: Work[Outcome], data: SharedData, report: Progress) -> Outcome:
        """Run ``work`` on a worker, and wait for it. Only this process can report."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "no QP solver|No loggers specified")
                return work(data, report)
        finally:
            gc.collect()  # streams are cyclic, and each run has its own copy of them

    def close(self) -> None:
        """End all work."""


def _call_in_worker(work: Work[Outcome], data: SharedData) -> Outcome:
    try:
        with _ONE_RUN:
            return Workers().call(work, data, lambda share: None)
    except Exception as error:  # it may not be picklable
        raise ValueError(one_line(error)) from None


class Processes(Workers):
    """Processes on this machine. Each has its own executor, so that it dies alone."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._started: list[ProcessPoolExecutor] = []
        self._idle: list[ProcessPoolExecutor] = []

    def call(self, work: Work[Outcome], data: SharedData, report: Progress) -> Outcome:
        try:
            executor = self._idle.pop()
        except IndexError:
            executor = self._start()
        future = executor.submit(_call_in_worker, work, data)
        if isinstance(future.exception(), TerminatedWorkerError):
            raise ValueError("its process died, perhaps out of memory")
        self._idle.append(executor)
        return future.result()

    def _start(self) -> ProcessPoolExecutor:
        threads = str(max(1, cpu_count() // self.count))
        executor = ProcessPoolExecutor(
            1,
            initializer=_set_up_process,
            initargs=(os.getpid(), multiprocessing.get_start_method()),
            env={name: os.environ.get(name, threads) for name in _THREAD_LIMITS},
        )
        self._started.append(executor)
        return executor

    def close(self) -> None:
        for executor in self._started:
            executor.shutdown(kill_workers=True)


def _set_up_process(caller_id: int, start_method: str) -> None:
    """Make a worker end when its caller has ended, however that did.

    :param start_method: the caller's own, for the processes of a ``DataLoader``.
    """
    multiprocessing.set_start_method(start_method, force=True)

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):  # on Windows, getppid() never changes
            caller = psutil.Process(caller_id)
            while caller.is_running() and caller.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Cluster(Workers):
    """A Dask cluster. It gives the job of a worker that dies to another."""

    count = _MOST_JOBS_ON_A_CLUSTER
    is_remote = True

    def __init__(self, client: Client) -> None:
        self._client, self._sending = client, threading.Lock()
        self._sent: dict[int, tuple[SharedData, Future]] = {}  # by the data's id
        self._jobs: list[Future] = []

    def call(self, work: Work[Outcome], data: SharedData, report: Progress) -> Outcome:
        from distributed import KilledWorker

        arguments = work, self._send_once(data)
        job = self._client.submit(_call_in_worker, *arguments, key=f"run-{uuid4().hex}")
        self._jobs.append(job)
        try:
            return job.result()
        except KilledWorker:
            raise ValueError("its workers kept dying, perhaps out of memory") from None

    def _send_once(self, data: SharedData) -> Future:
        """Send the data as a task, which outlives the workers that hold it."""
        with self._sending, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            if id(data) not in self._sent:
                # Dask would look inside an argument, and leaves a function as it is.
                sent = self._client.submit(lambda: data, key=f"data-{uuid4().hex}")
                self._sent[id(data)] = data, sent
            return self._sent[id(data)][1]

    def close(self) -> None:
        self._client.cancel(self._jobs)


def workers_for(jobs: int) -> Workers:
    """Choose the cluster of ``joblib.parallel_config("dask")``, or else processes."""
    backend, _ = get_active_backend()
    if type(backend).__module__ == "joblib._dask":
        return Cluster(backend.client)
    return Processes(jobs) if jobs > 1 else Workers()
