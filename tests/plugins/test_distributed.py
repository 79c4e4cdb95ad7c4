import os
import re
import socket
import subprocess
import sys

import distributed_worker as worker
import pytest
import torch
from helpers import benchmark, gap, train

from rwalk_avalanche import RWalkPlugin


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        worker.__file__,
        out,
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return (
        *(torch.load(out / f"{r}.pt", weights_only=True) for r in (0, 1)),
        done.stdout,
    )


@pytest.mark.parametrize("case", worker.CASES)
def test_two_ranks_on_half_batches_equal_one_process(ranks, case):
    first, second, alone = ranks[0][case], ranks[1][case], worker.run(case)
    for key in "weights", "importance":
        assert gap(first[key], second[key]) == 0
        assert gap(first[key], alone[key]) < 1e-4
    for key in "exemplars", "matrix":
        assert first[key] == second[key] == alone[key]


def test_ranks_share_their_kronecker_factors(ranks):
    first, second = (rank["kronecker"] for rank in ranks[:2])
    assert first[0] == second[0] == pytest.approx(worker.kronecker()[0], rel=1e-5)
    assert gap(first[1], second[1]) == gap(first[2], second[2]) == 0


def test_memories_and_scores_of_a_plain_loop_agree_across_ranks(ranks):
    assert ranks[0]["plain_parts"] == ranks[1]["plain_parts"] == worker.plain_parts()


def test_ranks_solve_the_head_of_one_process(ranks):
    assert gap(ranks[0]["solved"], ranks[1]["solved"]) == 0
    assert gap(ranks[0]["solved"], worker.solved_head()) < 1e-2


def test_ranks_with_different_random_states_keep_the_same_exemplars(ranks):
    assert ranks[0]["random"]["exemplars"] == ranks[1]["random"]["exemplars"] != []


def test_unwrapped_and_sharded_models_are_called_out(ranks):
    text = " ".join(ranks[0]["complaints"])
    assert "not wrapped in DistributedDataParallel" in text
    assert "sharded models are not supported" in text
    assert "not compatible" not in text  # Avalanche's, without supports_distributed


def test_the_example_learns(ranks):
    assert float(re.findall(r"AverageAccuracy\S+ = (\S+)", ranks[2])[-1]) > 0.7


def test_state_survives_compiling_and_unwrapping():
    def rewrap(s, k):
        if k:
            s.model = (
                torch.compile(s.model, backend="eager") if k == 1 else s.model._orig_mod
            )

    stream = benchmark().train_stream
    assert gap(train([RWalkPlugin(1)], stream, rewrap), train([RWalkPlugin(1)])) < 1e-6


@pytest.mark.parametrize("driver", ["plugin", "any_loop"])
def test_accumulating_under_no_sync_equals_whole_batches(ranks, driver):
    expected = train([plugin := RWalkPlugin(1, delta_t=3)], train_epochs=1)
    for rank in ranks[:2]:
        weights, importance = rank[driver]
        assert (
            gap(weights, expected) < 1e-5 and gap(importance, plugin.importance) < 1e-4
        )
