"""The fixtures of release 0.2.0, which wrote them. Never write them again."""

import pickle
import pickletools
import shutil
import zipfile
from functools import partial

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint
from helpers import ADAM, SGD, Saving, benchmark, gap, mlp, strategy, through_file
from released_parts import metrics, plugins, shown
from sample_files import FIXTURES

import rwalk_avalanche as rw
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.bench.engine import training

FOLDER = FIXTURES / "0.2.0"
STORED = torch.load(FOLDER / "states.pt", weights_only=True)
# A penalty comes as a Python float, but is a sum in single precision.
assert_close = partial(torch.testing.assert_close, rtol=2e-6, atol=1e-7)


def parts():
    made = plugins()
    return {**made, **metrics(made["rwalk"])}


@pytest.mark.parametrize("name", STORED["states"])
def test_a_state_opens_whole_and_is_saved_whole(name):
    part, again = parts()[name], parts()[name]
    part.load_state_dict(STORED["states"][name])
    again.load_state_dict(through_file(part.state_dict()))
    for loaded in part, again:
        assert_close(shown(loaded), STORED["shown"][name])


@pytest.mark.parametrize("pickled", [False, True])
def test_an_open_task_of_a_plain_loop_ends_as_it_did(pickled):
    rwalk = rw.RWalk(mlp(), 0.5, 0.7, 4)
    rwalk.model.load_state_dict(STORED["loop"]["model"])
    rwalk.load_state_dict(STORED["loop"]["state"])
    if pickled:
        rwalk = pickle.loads((FOLDER / "loop.pickle").read_bytes())
    with rwalk.task(SGD(rwalk.model.parameters())):
        pass
    assert_close(shown(rwalk), STORED["loop"]["shown"])


def test_conv_soap_goes_on():
    kernel = torch.zeros(3, 2, 1, 1)
    optimizer, kernel.grad = rw.ConvSOAP([kernel]), torch.ones_like(kernel)
    optimizer.load_state_dict(STORED["soap"])
    optimizer.step()
    assert optimizer.state[kernel]["step"] == 5 and 0 < kernel.abs().max() < 0.05


def our_names(path):
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        texts = {text for _, text, _ in pickletools.genops(archive.read(name))}
    return {t for t in texts if isinstance(t, str) and t.startswith("rwalk_avalanche")}


@pytest.mark.parametrize("name", ["strategy.pt", "strategy-from-callback.pt"])
def test_a_strategy_goes_on_and_is_saved_under_public_names(
    name, tmp_path, monkeypatch
):
    s, _ = maybe_load_checkpoint(strategy(), FOLDER / name)
    assert gap(s, STORED["model"]) == 0
    loaded = {type(plugin): plugin for plugin in s.plugins}
    for key, kind in ((key, type(part)) for key, part in plugins().items()):
        assert_close(shown(loaded[kind]), STORED["shown"].get(key, []))
    paths = tmp_path / "inside.pt", tmp_path / "after.pt"
    monkeypatch.setattr(Saving, "save", lambda s: rw.save_checkpoint(s, paths[0]))
    s.train(benchmark().train_stream[2])
    rw.save_checkpoint(s, paths[1])
    assert len(loaded[rw.RWalkPlugin].lambdas) == 3
    for path in paths:
        assert (
            {f"rwalk_avalanche {name}" for name in rw.__all__} > our_names(path) > set()
        )
        assert gap(maybe_load_checkpoint(strategy(optimizer=ADAM), path)[0], s) == 0


def test_a_pickle_of_a_later_format_is_refused():
    later = {**rw.LossMaskPlugin().__getstate__(), "format_version": 3}
    with pytest.raises(ValueError, match="format_version is 3"):
        rw.LossMaskPlugin().__setstate__(later)


def test_results_of_compare_stay_beside_new_ones(tmp_path):
    out = shutil.copytree(FOLDER / "compare", tmp_path / "out")
    (old,) = rw.load_results(out)
    assert old["intransigence"] is not None and old["config"]["lambda"] == 0.1
    rw.compare({"Mine": strategy}, benchmark(), head="single", out=out, progress=False)
    assert old in rw.load_results(out)
    assert rw.load_results(out).to_pandas().seeds.tolist() == [1, 1]


def test_the_runners_checkpoint_with_gaussians_is_resumed(tmp_path, monkeypatch):
    out = shutil.copytree(FOLDER / "bench", tmp_path / "out")
    tasks, train_task = [], training._train_task
    monkeypatch.setattr(
        training, "_train_task", lambda *a: tasks.append(a[-1]) or train_task(*a)
    )
    flags = "--recipe paper --method vanilla --gaussians --steps 20 --batch-size 4"
    data = ["--dataset", str(out / "tiny.npz"), "--out", str(out)]
    assert main(["run", *flags.split(), "--no-intransigence", *data]) == 0
    assert tasks == [2] and rw.load_results(out)[0]["accuracy"][1][0] > 0.5
