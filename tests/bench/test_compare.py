import gc
import os
import runpy
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from helpers import benchmark, mlp

from rwalk_avalanche import (
    RWalkPlugin,
    compare,
    load_results,
    plot_plane,
    rwalk_metrics,
)
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.bench.identity import digest

SETTINGS = {"factor": 0.99}
TRAINED = []


class Shrinking(SupervisedPlugin):
    def after_update(self, strategy, **kwargs):
        strategy.model[0].weight.data *= SETTINGS["factor"]

    def after_training(self, strategy, **kwargs):
        TRAINED.append(1)


def make(*plugins, rate=0.1, metrics=()):
    model = mlp()
    return Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), rate),
        train_mb_size=8,
        eval_mb_size=32,
        plugins=[plugin() for plugin in plugins],
        evaluator=EvaluationPlugin(list(metrics)),
    )


@pytest.fixture
def run(tmp_path):
    return partial(compare, out=tmp_path, head="single", progress=False)


def test_equals_runs_by_hand_and_every_reader_takes_the_files(run, tmp_path):
    methods = {
        "Mine": partial(make, Shrinking, rate=0.2),
        "RWalk": partial(make, RWalkPlugin),
    }
    before = torch.get_rng_state()
    results = run(methods, benchmark(), seeds=[3, 4], reference=make)
    assert torch.equal(before, torch.get_rng_state()) and not results.failures

    data, (metric,) = benchmark(), rwalk_metrics(head="single")
    torch.manual_seed(4)
    s = make(RWalkPlugin, metrics=[metric])
    for k, experience in enumerate(data.train_stream, 1):
        s.train(experience)
        s.eval(data.test_stream[:k])
    assert results[-1]["accuracy"] == metric.matrix() != results[1]["accuracy"]

    assert len(list(tmp_path.glob("references/*"))) == 2
    table, runs = results.to_pandas(), results.to_pandas(by_seed=True)
    means = runs.groupby("method").intransigence.mean()
    assert table.intransigence.tolist() == pytest.approx(means.tolist())
    assert table.lr.tolist() == [0.2, 0.1] and "Rate" in str(results)
    assert len(plot_plane(results).legends[0].texts) == 2
    assert main(["report", str(tmp_path)]) == 0


def test_only_an_unchanged_run_is_reused(run, monkeypatch, tmp_path):
    def reused(data=benchmark, **options):
        results = run({"Mine": partial(make, Shrinking, **options)}, data())
        assert len(results) == 1 and bool(results.reused) == (
            "Reused: Mine" in str(results)
        )
        return bool(results.reused)

    assert not reused()
    TRAINED.clear()
    assert reused() and not TRAINED
    assert not reused(rate=0.05)
    assert not reused(partial(benchmark, each=13))
    assert not reused(
        partial(benchmark, options=dict(transform_groups={"train": torch.neg}))
    )
    monkeypatch.setitem(SETTINGS, "factor", 0.5)
    assert not reused()
    monkeypatch.setattr(Shrinking, "after_update", lambda *_, **__: None)
    assert not reused() and reused()
    assert load_results(tmp_path).to_pandas().seeds.tolist() == [1] * 6


def test_a_benchmark_for_each_seed_is_averaged(run):
    results = run({"Plain": make}, lambda seed: benchmark(each=10 + seed), seeds=[0, 1])
    assert results.to_pandas().seeds.tolist() == [2]


def test_failures_are_named_and_cost_no_other_run(run):
    shared = make()
    methods = {
        "Diverges": partial(make, rate=float("inf")),
        "Typo": lambda: make(rat=1),
        "Shared": lambda: shared,
        "Plain": make,
    }
    results = run(methods, benchmark())
    assert [result["name"] for result in results] == ["Plain, single-head"]
    for cause in "Typo failed: TypeError", "share a Parameter", "diverged in task 1":
        assert cause in str(results)


def test_use_does_not_change_a_datasets_digest():
    data = benchmark()
    before = digest(data.train_stream[0].dataset)
    make().train(data.train_stream)
    assert digest(data.train_stream[0].dataset) == before


SCRIPT = """
from helpers import benchmark, strategy
from rwalk_avalanche import RWalkPlugin, compare

class Mine(RWalkPlugin):
    def after_update(self, strategy, **kwargs):
        super().after_update(strategy)
        assert "a" in {"a", "b", "c"}

print(compare({"Mine": lambda: strategy([Mine()])}, benchmark(), seeds=[0, 1], jobs=1))
"""


def test_another_process_reuses_the_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    runpy.run_path("script.py", run_name="__main__")
    assert "Mine" in (first := capsys.readouterr().out) and "Reused" not in first
    second = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert "Reused: Mine, seeds 0 1" in second


def test_memory_does_not_grow_with_the_number_of_methods(run):
    models, most_alive = weakref.WeakSet(), []

    def make_cyclic():
        strategy = make()
        strategy.itself = strategy
        models.add(strategy.model)
        most_alive.append(len(models))
        return strategy

    gc.disable()
    try:
        results = run({name: make_cyclic for name in "ab"}, benchmark())
    finally:
        gc.enable()
    assert len(results) == 2 and max(most_alive) == 2
