"""A table's search can try its settings on images of half the size."""

import runpy
from argparse import Namespace

import numpy as np
import pytest
from sample_files import ROOT

RUNS = runpy.run_path(ROOT / "benchmarks/runs.py")


@pytest.fixture
def args(tmp_path):
    images = np.random.RandomState(0).randint(256, size=(24, 3, 8, 8), dtype=np.uint8)
    y = np.arange(24) % 4
    arrays = dict(x_train=images, y_train=y, x_test=images[:8], y_test=y[:8])
    np.savez(tmp_path / "cifar100.npz", **arrays)
    options = dict(device="cpu", seeds=["0"], bf16=False, jobs=1, work=tmp_path)
    return Namespace(dataset="cifar100", data_root=tmp_path, **options)


def test_each_pixel_is_the_mean_of_four(args):
    full = np.load(args.data_root / "cifar100.npz")["x_train"].astype(float)
    corners = [full[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]
    half = RUNS["half_size"](args)
    assert half.train_size == 24
    assert np.array_equal(half.x[:24], (sum(corners) / 4).round())


def test_only_the_trials_have_the_small_images(args):
    command = "run --tasks 2 --steps 1 --search lambda=1,3"
    results = RUNS["run"](args, [command], trial_data=RUNS["half_size"](args))
    tried = [
        (t["config"]["dataset"], t["config"]["validation"]) for t in results.trials
    ]
    assert tried == [("cifar100-half.npz", True)] * 2
    assert [run["config"]["dataset"] for run in results] == ["cifar100"]
