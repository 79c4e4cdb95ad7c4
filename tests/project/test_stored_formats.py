"""Saving and resuming, and the stored formats, of which fixtures/ has one each."""

import pickle
import shutil
from functools import partial

import dill
import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint
from helpers import (
    ADAM,
    at_step,
    benchmark,
    gap,
    growing,
    mlp,
    noisy,
    on,
    strategy,
    through_file,
    train,
)
from sample_files import FIXTURES, log, pictures, rows
from torch import nn

from rwalk_avalanche import (
    EntropySelectionStrategy,
    EWCPlusPlusPlugin,
    ExemplarReplayPlugin,
    LossMaskPlugin,
    PathIntegralPlugin,
    RWalkPlugin,
    TidyCSVLogger,
    rwalk_metrics,
    save_checkpoint,
)

MAKERS = {
    "rwalk": partial(RWalkPlugin, 0.5, 0.9, 4),
    "ewc": partial(EWCPlusPlusPlugin, 0.5, fisher="empirical", fisher_samples=5),
    "pi": partial(PathIntegralPlugin, 0.02),
    "replay": lambda: ExemplarReplayPlugin(
        2, EntropySelectionStrategy(seed=3), repeats=1
    ),
    "mask": partial(LossMaskPlugin, "single"),
}


def everything():
    return {name: make() for name, make in MAKERS.items()}


@pytest.mark.parametrize("name", MAKERS)
def test_resume_from_state_dicts(name):
    old, new, data = MAKERS[name](), MAKERS[name](), benchmark().train_stream
    trained, s = train([old], data[:1]), strategy([new])
    s.model.load_state_dict(trained.model.state_dict())
    new.load_state_dict(through_file(old.state_dict()))
    s.train(data[1:], shuffle=False)
    assert gap(s, train([MAKERS[name]()])) == 0 < gap(s, train([]))


def test_loaded_exemplars_get_their_transforms_when_training_goes_on():
    old, new, stream = ExemplarReplayPlugin(2), ExemplarReplayPlugin(2), pictures()
    train([old], stream[:2])
    new.load_state_dict(through_file(old.state_dict()))
    train([new], stream[2:])
    kept = [
        [x.tolist() for x, *_ in p.storage_policy.buffer.eval()] for p in (old, new)
    ]
    assert kept[1][:8] == kept[0] and len(kept[1]) == 12


def test_a_state_taken_in_the_middle_of_a_window():
    plugin = MAKERS["rwalk"]()
    reload = at_step(
        19, lambda s: plugin.load_state_dict(through_file(plugin.state_dict()))
    )
    assert (
        gap(
            train([plugin, on(after_training_iteration=reload)]),
            train([MAKERS["rwalk"]()]),
        )
        == 0
    )


@pytest.mark.parametrize(
    "model, message",
    [
        (
            lambda: nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 6)),
            r"'0.weight'.*\[9, 5\]",
        ),
        (lambda: mlp(nn.ReLU()), "'2.weight'.*no such parameter"),
    ],
)
def test_state_of_another_model_names_the_parameter(model, message):
    old, new = RWalkPlugin(), RWalkPlugin()
    train([old])
    with pytest.raises(ValueError, match=message):
        new.load_state_dict(old.state_dict(), model())
    new.load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match=message):
        train([new], model=model)


def test_a_head_may_have_grown_since_the_state_was_taken():
    old, new, data = RWalkPlugin(), RWalkPlugin(), benchmark()
    s = train([old], data.train_stream[:1], model=growing)
    s.eval(data.test_stream)
    new.load_state_dict(old.state_dict(), s.model)
    assert gap(new.importance, old.importance) == 0


@pytest.mark.parametrize("make", [*MAKERS.values(), lambda: rwalk_metrics()[0]])
def test_newer_or_foreign_state_is_refused(make):
    state = make().state_dict()
    later = state["format_version"] + 1
    with pytest.raises(ValueError, match=f"format_version is {later}"):
        make().load_state_dict({**state, "format_version": later})
    with pytest.raises(ValueError, match="kind is 'Adam'"):
        make().load_state_dict({**state, "kind": "Adam"})


@pytest.mark.filterwarnings("error::dill.PicklingWarning")
@pytest.mark.parametrize("model", [noisy, growing])
def test_a_whole_strategy_resumes_exactly(model, tmp_path):
    data, path = benchmark(), tmp_path / "strategy.pt"

    def run(stop):
        s = strategy(everything().values(), model, ADAM, metrics=rwalk_metrics())
        s, done = maybe_load_checkpoint(s, path)
        for experience in data.train_stream[done:stop]:
            s.train(experience)
            s.eval(data.test_stream)
            save_checkpoint(s, path)
        return s

    whole = run(3)
    path.unlink()
    run(1)
    resumed = run(3)
    assert gap(resumed, whole) == 0 and dill.settings["byref"] is False
    assert resumed.evaluator.metrics[0].matrix() == whole.evaluator.metrics[0].matrix()


def test_a_failed_save_keeps_the_old_checkpoint(tmp_path):
    s, path = strategy(), tmp_path / "strategy.pt"
    save_checkpoint(s, path)
    before, s.unpicklable = path.read_bytes(), (i for i in "ab")
    with pytest.raises(TypeError):
        save_checkpoint(s, path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_memory_is_eight_buffers_however_many_tasks():
    plugin = RWalkPlugin()
    s = train([plugin], benchmark([(0, 1)] * 30, each=2).train_stream)
    holders = plugin._regulariser.statistics, *plugin._regulariser.penalties
    views = [field for holder in holders for field in holder.buffers.views.values()]
    storages = {
        v.untyped_storage().data_ptr(): v.untyped_storage().nbytes()
        for field in views
        for v in field.values()
    }
    assert sum(storages.values()) == 8 * 4 * sum(
        p.numel() for p in s.model.parameters()
    )
    early = RWalkPlugin()
    train([early])
    assert len(pickle.dumps(plugin)) == pytest.approx(
        len(pickle.dumps(early)), rel=0.01
    )


# The fixtures were written by release 0.1.0. Add new ones; never write these again.


@pytest.mark.parametrize("pickled", [False, True])
def test_stored_plugins_open_and_train_on_as_they_did(pickled):
    stored = torch.load(FIXTURES / "states-v1.pt", weights_only=True)
    plugins, (metric,) = everything(), rwalk_metrics()
    for name, part in {**plugins, "metrics": metric}.items():
        part.load_state_dict(stored[name])
    if pickled:  # as inside a checkpoint of a whole strategy
        plugins, metric = pickle.loads((FIXTURES / "plugins-v1.pickle").read_bytes())
    s = strategy(plugins.values(), metrics=[metric])
    s.model.load_state_dict(stored["model"])
    s.train(benchmark().train_stream[2], shuffle=False)
    assert gap(s, stored["final"]) < 1e-4
    assert metric.matrix()[:2] == stored["matrix"]


def test_a_stored_csv_log_is_continued(tmp_path):
    path = shutil.copy(FIXTURES / "log-v1.csv", tmp_path)
    log(TidyCSVLogger(path), later=1)
    first, *_, last = rows(path)
    assert first["metric"] == "AverageAccuracy/eval_phase/test_stream"
    assert last == dict(step="7", metric="later", value="1", format_version="1")


@pytest.mark.parametrize("name", ["strategy-v1.pt", "strategy-v1-from-callback.pt"])
def test_stored_strategies_name_old_modules_and_train_on(name, tmp_path, monkeypatch):
    """They hold every class that release 0.1.0 could pickle."""
    monkeypatch.chdir(tmp_path)
    s, _ = maybe_load_checkpoint(strategy(), FIXTURES / name)
    s.train(benchmark().train_stream[2], shuffle=False)
    assert gap(s, torch.load(FIXTURES / "strategy-v1-final.pt")) < 1e-4
    assert "Intransigence/eval_phase/test_stream" in s.eval(benchmark().test_stream)
    reference, buffer, *rules = s.others
    assert len(reference) == 3 and buffer.per_class == 1 and len(rules) == 2
    save_checkpoint(s, "again.pt")
    assert gap(maybe_load_checkpoint(strategy(), "again.pt")[0], s) == 0
