import gc
import os
import runpy
import subprocess
import sys
import threading
import weakref
from functools import partial

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, LwFPlugin, ReplayPlugin
from avalanche.training.storage_policy import ClassBalancedBuffer
from helpers import SGD, benchmark, mlp
from torch import nn

from rwalk_avalanche import (
    Method,
    RWalkPlugin,
    compare,
    load_results,
    plot_plane,
    rwalk_metrics,
)
from rwalk_avalanche.bench.cli import main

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


def test_it_equals_a_run_by_hand(run):
    results = run({"RWalk": partial(make, RWalkPlugin)}, benchmark(), seeds=[3, 4])
    data, (metric,) = benchmark(), rwalk_metrics(head="single")
    torch.manual_seed(4)
    s = make(RWalkPlugin, metrics=[metric])
    for k, experience in enumerate(data.train_stream, 1):
        s.train(experience)
        s.eval(data.test_stream[:k])
    assert results[1]["accuracy"] == metric.matrix() != results[0]["accuracy"]


def test_it_leaves_the_callers_random_state_alone(run):
    data = benchmark()
    before = torch.get_rng_state()
    run({"Plain": make}, data, reference=make)
    assert torch.equal(before, torch.get_rng_state())


def test_pandas_the_plots_and_the_report_take_its_results(run, tmp_path):
    methods = {
        "Mine": Method(lambda lr: make(Shrinking, rate=lr), {"lr": 0.2}),
        "RWalk": Method(lambda lr: make(RWalkPlugin, rate=lr), {"lr": 0.1}),
    }
    results = run(methods, benchmark(), seeds=[3, 4], reference=make)
    table, runs = results.to_pandas(), results.to_pandas(by_seed=True)
    means = runs.groupby("method").intransigence.mean()
    assert table.intransigence.tolist() == pytest.approx(means.tolist())
    assert len(plot_plane(results).legends[0].texts) == 2
    assert main(["report", str(tmp_path)]) == 0


def test_resume_goes_by_name_settings_seed_and_data(run, tmp_path):
    def reused(name="Mine", data=benchmark, rate=0.1, **options):
        method = Method(partial(make, Shrinking), {"rate": rate})
        TRAINED.clear()
        results = run({name: method}, data(), resume=True, **options)
        assert len(results) == 1 and bool(results.reused) == (not TRAINED)
        assert bool(results.reused) == (f"Reused: {name}" in str(results))
        return bool(results.reused)

    def edited():
        data = benchmark()
        data.train_stream[1].dataset[17][0].add_(1e-3)
        return data

    flipped = partial(benchmark, options=dict(transform_groups={"train": torch.neg}))
    changes = [
        {},
        {"name": "Yours"},
        {"rate": 0.05},
        {"data": edited},
        {"data": flipped},
    ]
    for change in *changes, {"train_options": {"shuffle": False}}, {"seeds": [1]}:
        assert not reused(**change) and reused(**change)
    assert sorted(load_results(tmp_path).to_pandas().seeds) == [1] * 5 + [2]


def test_without_resume_it_trains_and_keeps_the_earlier_files(
    run, monkeypatch, tmp_path
):
    def again():
        return run({"Mine": partial(make, Shrinking)}, benchmark(), reference=make)

    first = again()
    files = [path.read_bytes() for path in tmp_path.rglob("*seed0*.[jr][se]*")]
    monkeypatch.setitem(SETTINGS, "factor", 0.5)
    second = again()
    assert second[0]["accuracy"] != first[0]["accuracy"] and not second.reused
    assert "1 stored run could have been reused" in str(second)
    assert "could have" not in str(first) and load_results(tmp_path) == second
    assert sorted(p.read_bytes() for p in tmp_path.glob("earlier/*")) == sorted(files)
    monkeypatch.setitem(SETTINGS, "factor", float("inf"))
    assert again() == [] == load_results(tmp_path)
    assert second[0] in load_results(tmp_path / "earlier")


def test_new_data_for_one_seed_replaces_its_run(run, tmp_path):
    def data(size, seed):
        return benchmark(each=size if seed else 10)

    for size in 11, 12:
        results = run({"Plain": make}, partial(data, size), seeds=[0, 1], resume=True)
    assert [r["config"]["seed"] for r in results.reused] == [0]
    assert len(load_results(tmp_path)) == 2


def test_a_diverged_reference_is_a_failure(run):
    results = run(
        {"Plain": make}, benchmark(), reference=partial(make, rate=float("inf"))
    )
    assert results[0]["intransigence"] is None and "diverged" in results.failures[0]


def test_runs_share_no_state(run):
    frozen, buffer = nn.BatchNorm1d(5).requires_grad_(False), ClassBalancedBuffer(9)

    def on_backbone():
        model = nn.Sequential(frozen, mlp())
        return Naive(model=model, optimizer=SGD(model.parameters()), train_mb_size=7)

    replay = partial(make, lambda: ReplayPlugin(9, storage_policy=buffer))
    results = run({"A": on_backbone, "B": on_backbone, "C": replay}, benchmark())
    assert results[0]["accuracy"] == results[1]["accuracy"]
    assert not frozen.running_mean.any()
    assert "share a ClassBalancedBuffer" in results.failures[0]


def test_it_is_quiet_and_makes_a_strategy_only_to_train_it(run, capsys):
    made = []

    def with_default_logger():
        made.append(model := mlp())
        return Naive(model=model, optimizer=SGD(model.parameters()), train_mb_size=7)

    for _ in range(2):
        run({"Plain": with_default_logger}, benchmark(), resume=True)
    assert len(made) == 1 and capsys.readouterr() == ("", "")


def test_workers_have_the_callers_variables_and_patches(run, monkeypatch):
    def ascend(self, strategy, **kwargs):
        strategy.loss = -strategy.loss

    methods = {"Mine": partial(make, Shrinking), "LwF": partial(make, LwFPlugin)}
    before = run(methods, benchmark())
    monkeypatch.setitem(SETTINGS, "factor", 0.5)
    monkeypatch.setattr(LwFPlugin, "before_backward", ascend)
    lock = threading.Lock()
    parallel = run({**methods, "Locked": lambda: lock and make()}, benchmark(), jobs=2)
    assert "Locked failed: it cannot be sent to workers" in parallel.failures[0]
    for old, sent, local in zip(
        before, parallel, run(methods, benchmark()), strict=True
    ):
        assert sent["accuracy"] == local["accuracy"] != old["accuracy"]


def test_bad_settings_are_refused_before_any_training(run):
    for settings, cause in ({"seed": 1}, "cannot have seed"), ({"f": len}, "a number"):
        with pytest.raises(ValueError, match=cause):
            run({"Mine": Method(make, settings)}, benchmark())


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


SCRIPT = """
from helpers import benchmark, strategy
from rwalk_avalanche import RWalkPlugin, compare

class Mine(RWalkPlugin):
    def after_update(self, strategy, **kwargs):
        super().after_update(strategy)
        assert "a" in {"a", "b", "c"}

methods = {"Mine": lambda: strategy([Mine()])}
print(compare(methods, benchmark(), seeds=[0, 1], resume=True))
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
    assert len(results) == 2 and max(most_alive) == 1
