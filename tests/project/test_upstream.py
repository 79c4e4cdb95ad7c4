"""The modules for Avalanche pass their own tests, and give this package's numbers."""

import importlib.util
import pickle
import runpy
import sys
import unittest
from pathlib import Path

import pytest
import torch
from avalanche.training.plugins import RWalkPlugin as BuiltIn
from helpers import (
    ADAM,
    SGD,
    Heads,
    benchmark,
    gap,
    growing,
    mlp,
    noisy,
    strategy,
    train,
)
from sample_files import ROOT

import rwalk_avalanche as rw

SCRIPT = runpy.run_path(str(ROOT / "upstream/apply.py"))


def load(path, name):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def proposal(monkeypatch):
    """Loads a module under the name that it will have in Avalanche."""

    def install(name):
        place = Path(SCRIPT["PROPOSALS"][name][0])
        dotted = ".".join(place.with_suffix("").parts)
        module = load(ROOT / "upstream" / name / place.name, dotted)
        monkeypatch.setitem(sys.modules, dotted, module)
        return module

    return install


@pytest.mark.parametrize("name", SCRIPT["PROPOSALS"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_its_own_tests_pass(name, proposal):
    proposal(name)
    (path,) = (ROOT / "upstream" / name).glob("test_*.py")
    suite = unittest.defaultTestLoader.loadTestsFromModule(load(path, path.stem))
    result = unittest.TextTestRunner().run(suite)
    assert result.testsRun and result.wasSuccessful()


@pytest.mark.parametrize("optimizer", [SGD, ADAM])
@pytest.mark.parametrize("window", [3, 50])
@pytest.mark.parametrize("model", [mlp, noisy, growing, Heads])
def test_rwalk_gives_this_packages_weights(proposal, model, window, optimizer):
    def run(kind):
        tasks = [0, 1, 2] if model is Heads else None
        stream = benchmark(tasks=tasks, dtype=torch.float64).train_stream
        plugins = [kind(1, delta_t=window)]
        return train(plugins, stream, model=model, optimizer=optimizer)

    torch.set_default_dtype(torch.float64)
    try:
        assert gap(run(proposal("rwalk").RWalkPlugin), run(rw.RWalkPlugin)) < 1e-7
    finally:
        torch.set_default_dtype(torch.float32)


def test_rwalk_loads_a_pickle_of_the_built_in(proposal):
    stream = benchmark().train_stream
    s = train([old := BuiltIn(1, delta_t=3)], stream[:2])
    pickled, kind = pickle.dumps(old), proposal("rwalk").RWalkPlugin
    s.plugins[0] = new = pickle.loads(pickled)
    s.model[0].weight.data += 0.1
    losses = []
    for callback in old.before_backward, new.after_backward:
        s.loss = torch.zeros(())
        callback(s)
        losses.append(s.loss.item())
    assert type(new) is kind and losses[0] == pytest.approx(losses[1]) and losses[0] > 0
    s.train(stream[2])
    assert all(weight.isfinite().all() for weight in s.model.parameters())


@pytest.mark.parametrize("rule", ["Entropy", "PlaneDistance", "MeanOfFeatures"])
def test_the_rules_pick_what_this_packages_pick(proposal, rule):
    name, s = f"{rule}SelectionStrategy", train(model=noisy)
    arguments = [] if rule == "Entropy" else ["4"]
    orders = []
    for selector in (
        getattr(proposal("selection"), name)(*arguments),
        getattr(rw, name)(),
    ):
        torch.manual_seed(1)
        orders.append(
            list(selector.make_sorted_indices(s, benchmark().train_stream[0].dataset))
        )
    assert orders[0] == orders[1] != sorted(orders[0])


def test_the_measures_are_this_packages(proposal):
    reference, data = [0.9, None, 0.8], benchmark()
    theirs = proposal("measures").ForgettingAndIntransigence(reference)
    s = strategy(metrics=[theirs, *rw.rwalk_metrics(reference, suffix="_own")])
    with pytest.warns(UserWarning, match="no Intransigence"):
        for experience in data.train_stream:
            s.train(experience)
            values = s.eval(data.test_stream)
    for name in "AverageAccuracy", "AverageForgetting", "Intransigence":
        ours = values[f"{name}_own/eval_phase/test_stream"]
        assert values[f"{name}/eval_phase/test_stream"] == pytest.approx(ours)


def test_the_script_copies_each_file_and_exports_once(tmp_path):
    for module, tests, _ in SCRIPT["PROPOSALS"].values():
        for folder in tmp_path / Path(module).parent, tmp_path / tests:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "__init__.py").write_text("")
    for name in [*SCRIPT["PROPOSALS"]] * 2:
        SCRIPT["apply"](name, tmp_path)
    assert len(list(tmp_path.rglob("[!_]*.py"))) == 6
    exports = tmp_path / "avalanche/evaluation/metrics/__init__.py"
    assert exports.read_text() == "from .intransigence import *\n"
