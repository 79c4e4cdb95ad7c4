"""Running jobs on a Dask cluster, whose workers share no folder with the caller."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from uuid import uuid4

from joblib.parallel import get_active_backend
from tqdm.auto import tqdm

from .workers import one_line, quiet_work

# Seeds belong to a process, so a worker with several threads trains one run at a time.
_ONE_RUN = threading.Lock()


class RemoteJob(NamedTuple):
    """A worker calls ``compute(data)``, and the caller ``save`` on what it returns."""

    name: str
    units: int
    data: Any
    compute: Callable[[Any], Any]
    save: Callable[[Any], None]


class Cluster:
    """While this lives, the cluster keeps the data. Each worker fetches it once."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._sent: dict[int, tuple[Any, Any]] = {}  # data and its future, by id

    @classmethod
    def from_joblib(cls) -> Cluster | None:
        """The cluster of ``joblib.parallel_config("dask")``, inside such a block."""
        backend, _ = get_active_backend()
        return (
            cls(backend.client) if type(backend).__module__ == "joblib._dask" else None
        )

    def _future_of(self, data: Any) -> Any:
        """As a task, and not scattered, it survives the workers that hold it."""
        if id(data) not in self._sent:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                future = self._client.submit(_Holder(data), key=f"data-{uuid4().hex}")
            self._sent[id(data)] = data, future
        return self._sent[id(data)][1]

    def execute(
        self, jobs: Sequence[RemoteJob], unit: str, progress: bool
    ) -> dict[str, str]:
        """Save each job as it ends. Returns the cause for each that failed, by name.

        Dask gives the jobs of a worker that dies to another.
        """
        from distributed import KilledWorker, as_completed

        futures = {
            self._client.submit(
                _attempt,
                job.compute,
                self._future_of(job.data),
                key=f"run-{uuid4().hex}",
            ): job
            for job in jobs
        }
        failures, total = {}, sum(job.units for job in jobs)
        with tqdm(total=total, unit=unit, disable=not (jobs and progress)) as bar:
            for future in as_completed(futures, loop=self._client.loop):
                job = futures.pop(future)
                try:
                    outcome, cause = future.result()
                    if not cause:
                        job.save(outcome)
                except KilledWorker:
                    cause = "its workers kept dying, perhaps out of memory"
                except Exception as error:  # one failed run must not cost the others
                    cause = one_line(error)
                if cause:
                    failures[job.name] = cause
                bar.update(job.units)
        return failures


@contextmanager
def connected(address: str) -> Iterator[Cluster]:
    """The cluster of this scheduler."""
    try:
        from distributed import Client
    except ImportError:
        raise ValueError(
            "--scheduler needs Dask: pip install 'dask[distributed]'"
        ) from None
    with Client(address, set_as_default=False) as client:
        yield Cluster(client)


class _Holder:
    """Dask would look inside an argument, and leaves a function as it is."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __call__(self) -> Any:
        return self._data


def _attempt(compute: Callable[[Any], Any], data: Any) -> tuple[Any, str]:
    """The outcome, or the cause of a failure. An exception may not be picklable."""
    try:
        with _ONE_RUN, quiet_work():
            return compute(data), ""
    except Exception as error:
        return None, one_line(error)
