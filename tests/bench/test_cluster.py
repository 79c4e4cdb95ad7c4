"""A real Dask cluster on loopback, whose workers have folders of their own."""

import os
from collections import Counter

import dask
import joblib
import pytest
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context
from helpers import SGD, benchmark, on, strategy

from rwalk_avalanche import Method, RWalkPlugin, compare, load_results
from rwalk_avalanche.bench.cli import main


@pytest.fixture(scope="module")
def client():
    """Its workers are forks of one process, which imports Avalanche for them all."""
    options = dict(host="127.0.0.1", dashboard_address=None, threads_per_worker=2)
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        get_mp_context().set_forkserver_preload(["distributed", "avalanche"])
        with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as opened:
            yield opened


def contents(results):
    return [(run["config"], run["accuracy"], run["reference"]) for run in results]


def make(lr, marker=None):
    """With a marker, the first strategy to reach its second task kills its worker."""

    def die_once(s):
        if marker and s.clock.train_exp_counter and not os.path.exists(marker):
            open(marker, "w").close()
            os._exit(9)

    plugins = [RWalkPlugin(), on(before_training_exp=die_once)]
    return strategy(plugins, optimizer=lambda p: SGD(p, lr=lr))


def run(folder, marker=None):
    methods = {
        "Searched": Method(make, search={"lr": [0.01, 0.1, 1e38]}),
        "Unlucky": lambda: make(0.05, marker),
    }
    options = dict(seeds=[0, 1], reference=lambda: make(0.1), progress=False)
    return compare(methods, benchmark([(0, 1), (2, 3)]), out=folder, **options)


def test_the_runner_gives_the_same_files_and_sends_its_data_once(client, tmp_path):
    flags = ["run", "--steps=3", "--tasks=2", "--seeds", "0", "1", "--trials=2"]
    remote = ["--scheduler", client.scheduler.address]
    assert main([*flags, f"--out={tmp_path / 'far'}", *remote]) == 0
    assert main([*flags, f"--out={tmp_path / 'near'}"]) == 0
    far, near = (load_results(tmp_path / name) for name in ("far", "near"))
    assert contents(far) == contents(near) and len(far) == 2
    assert not (tmp_path / "far/checkpoints").exists()
    logs = client.run(lambda dask_worker: list(dask_worker.state.log)).values()
    arrivals = [Counter(e[0] for e in log if e[1] == "put-in-memory") for log in logs]
    sent = [
        (key, n) for worker in arrivals for key, n in worker.items() if "data-" in key
    ]
    assert len({key for key, _ in sent}) == 1 and {n for _, n in sent} == {1}


def test_compare_equals_one_job_although_a_worker_is_killed(client, tmp_path):
    with joblib.parallel_config("dask"):
        far = run(tmp_path / "far", marker := str(tmp_path / "killed"))
    near = run(tmp_path / "near")
    assert os.path.exists(marker) and not far.failures and len(far) == 4
    assert contents(far) == contents(near) and contents(far.trials) == contents(
        near.trials
    )
    assert len(load_results(tmp_path / "far")) == 4
