"""Interrupted and repeated calls of ``compare``, its streams, and its workers."""

import importlib
from functools import partial

import numpy as np
import pytest
import torch
from avalanche.benchmarks import data_incremental_benchmark, tensors_benchmark
from helpers import SGD, benchmark, blobs, strategy

from rwalk_avalanche import Method, compare, load_results, rwalk_metrics


def make(lr=0.1, scale=1):
    return strategy(optimizer=partial(SGD, lr=lr * scale), train_epochs=1)


def run(methods, out, streams=None, **options):
    return compare(methods, streams or benchmark(), out=out, progress=False, **options)


def stopping_at(call):
    calls = iter(range(99))

    def make_or_stop(**settings):
        if next(calls) == call:
            raise KeyboardInterrupt
        return make(**settings)

    return make_or_stop


@pytest.mark.parametrize("search", [{}, {"lr": [0.1, 0.2]}])
def test_resuming_an_interrupted_rerun_reuses_nothing_of_the_old_code(search, tmp_path):
    def accuracies(function, out, **options):
        methods = {"Mine": Method(function, search=search)}
        return [r["accuracy"] for r in run(methods, out, seeds=[0, 1], **options)]

    old = accuracies(partial(make, scale=0), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        accuracies(stopping_at(1), tmp_path)
    resumed = accuracies(make, tmp_path, resume=True)
    assert resumed == accuracies(make, tmp_path / "fresh") != old
    assert [r["accuracy"] for r in load_results(tmp_path / "earlier")] == old


def test_a_retrained_reference_reaches_every_row_that_has_it(tmp_path):
    run({"First": make}, tmp_path, reference=partial(make, lr=0))
    run({"Second": make}, tmp_path, reference=make)
    first, second = load_results(tmp_path)
    assert first["reference"] == second["reference"]


@pytest.mark.parametrize("values", [np.array([0.1, 0.2]), [np.int64(0), np.int64(1)]])
def test_a_search_takes_numpys_values(values, tmp_path):
    (result,) = run({"Mine": Method(make, search={"lr": values})}, tmp_path)
    assert result["config"]["lr"] in values


def test_one_test_set_is_split_by_classes_that_may_return(tmp_path):
    tasks, (x, y), learners = [blobs([0, 1]), blobs([1, 2])], blobs(range(3)), []
    options = {"task_labels": [0, 0], "complete_test_set_only": True}
    streams = tensors_benchmark(tasks, [(x, y)], **options)

    def kept():
        learners.append(make())
        return learners[-1]

    (result,) = run({"Mine": kept}, tmp_path, streams, reference=make)
    is_right = (learners[0].model(x).argmax(1) == y).float()
    expected = [is_right[y != absent].mean().item() for absent in (2, 0)]
    assert result["accuracy"][-1] == pytest.approx(expected)
    assert result["intransigence"] is not None


def test_tasks_that_come_in_parts_get_no_wrong_accuracy():
    tasks = [blobs([0, 1], seed=seed) for seed in range(2)]
    whole = tensors_benchmark(tasks, tasks, task_labels=[0, 0])
    parts = data_incremental_benchmark(whole, 14)
    learner = strategy(metrics=rwalk_metrics())
    learner.train(parts.train_stream[:2])
    with pytest.warns(UserWarning, match="2 test sets for 4 experiences"):
        assert not learner.eval(parts.test_stream)


LAB = {
    "__init__": "",
    "state": """
import threading

LOCAL, RATES = threading.local(), []
SCALE = 0

def rate():
    LOCAL.rate = SCALE * sum(RATES)
    return LOCAL.rate
""",
    "methods": """
import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from . import state

def make():
    model, state.SCALE = torch.nn.Linear(5, 6), 1
    optimizer = torch.optim.SGD(model.parameters(), state.rate())
    state.SCALE = 0
    return Naive(model=model, optimizer=optimizer, evaluator=EvaluationPlugin())
""",
}


def test_workers_get_a_whole_package_and_may_load_data_in_workers(
    tmp_path, monkeypatch
):
    (tmp_path / "whole_lab").mkdir()
    for name, text in LAB.items():
        (tmp_path / "whole_lab" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    methods = importlib.import_module("whole_lab.methods")
    methods.state.RATES.append(0.1)
    data = [blobs([0, 1]), blobs([2, 3])]
    streams = tensors_benchmark(data, data, task_labels=[0, 0])
    options = {"seeds": [0, 1], "train_options": {"num_workers": 1}}
    one, two = (
        run({"Mine": methods.make}, tmp_path / str(jobs), streams, jobs=jobs, **options)
        for jobs in (1, 2)
    )
    assert len(two) == 2, two.failures
    torch.testing.assert_close(*([r["accuracy"] for r in rs] for rs in (one, two)))
