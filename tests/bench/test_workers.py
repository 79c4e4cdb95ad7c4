import errno
import fcntl
import os
import threading
from contextlib import closing

import pytest
from filelock import FileLock

from rwalk_avalanche.bench.engine.jobs import Job, execute
from rwalk_avalanche.bench.engine.workers import Processes, Workers


def test_a_job_that_another_command_holds_comes_last(tmp_path):
    order, held, finished = [], threading.Event(), threading.Event()

    def other_command():
        with FileLock(tmp_path / "a"):
            held.set()
            finished.wait(30)
            order.append("other")

    def run_b(*_):
        order.append("b")
        finished.set()

    threading.Thread(target=other_command).start()
    held.wait(30)
    jobs = [
        Job("a", 1, tmp_path / "a", lambda *_: order.append("a")),
        Job("b", 1, tmp_path / "b", run_b),
    ]
    assert execute(jobs, Workers(), progress=False) == {}
    assert order == ["b", "other", "a"]


def test_a_worker_that_dies_costs_only_its_own_job(tmp_path):
    done = []

    def die_on_b(name, report):
        return os._exit(9) if name == "b" else name

    def job(name):
        def work(workers, report):
            done.append(workers.call(die_on_b, name, report))

        return Job(name, 1, tmp_path / name, work)

    with closing(Processes(2)) as workers:
        failures = execute([*map(job, "abcde")], workers, progress=False)
    assert failures == {"b": "its process died, perhaps out of memory"}
    assert sorted(done) == [*"acde"]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_makes_nobody_wait(tmp_path, monkeypatch, code):
    def no_locks(*arguments):
        raise OSError(code, os.strerror(code))

    done = []
    (tmp_path / "a").touch()  # as a killed command leaves it
    monkeypatch.setattr(fcntl, "flock", no_locks)
    job = Job("a", 1, tmp_path / "a", lambda *_: done.append("a"))
    assert execute([job], Workers(), progress=False) == {}
    assert done == ["a"]
