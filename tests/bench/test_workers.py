import errno
import fcntl
import os
import threading

import pytest
from filelock import FileLock

from rwalk_avalanche.bench.workers import Job, execute


def test_a_job_that_another_command_holds_comes_last(tmp_path):
    order, held, finished = [], threading.Event(), threading.Event()

    def other_command():
        with FileLock(tmp_path / "a"):
            held.set()
            finished.wait(30)
            order.append("other")

    threading.Thread(target=other_command).start()
    held.wait(30)
    jobs = [
        Job("a", 1, tmp_path / "a", lambda _: order.append("a")),
        Job("b", 1, tmp_path / "b", lambda _: (order.append("b"), finished.set())),
    ]
    assert execute(jobs, 1, "step", progress=False) == {}
    assert order == ["b", "other", "a"]


def test_a_worker_that_dies_costs_only_its_own_job(tmp_path):
    def job(name):
        def work(on_unit):
            os._exit(9) if name == "b" else (tmp_path / f"{name}.done").touch()

        return Job(name, 1, tmp_path / name, work)

    failures = execute([*map(job, "abcde")], 2, "step", progress=False)
    assert failures == {"b": "its process died, perhaps out of memory"}
    assert sorted(path.stem for path in tmp_path.glob("*.done")) == [*"acde"]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_makes_nobody_wait(tmp_path, monkeypatch, code):
    def no_locks(*arguments):
        raise OSError(code, os.strerror(code))

    done = []
    (tmp_path / "a").touch()  # as a killed command leaves it
    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert execute([Job("a", 1, tmp_path / "a", done.append)], 1, "step", False) == {}
    assert len(done) == 1
