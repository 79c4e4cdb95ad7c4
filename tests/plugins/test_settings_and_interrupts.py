"""Settings that change later, Ctrl-C, and other people's parts in a checkpoint."""

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.training.plugins import AGEMPlugin
from helpers import at_step, benchmark, gap, interrupt, mlp, noisy, on, strategy

import rwalk_avalanche as rw


@pytest.mark.parametrize(
    "make, name, value",
    [
        (rw.RWalkPlugin, "ewc_lambda", "1e-1"),
        (rw.RWalkPlugin, "delta_t", 0),
        (rw.PathIntegralPlugin, "eps", 0),
        (lambda: rw.RWalk(mlp()), "ewc_lambda", "auto"),
        (rw.ExemplarReplayPlugin, "repeats", "2"),
        (rw.ExemplarReplayPlugin, "mixing", "adjusted"),
        (rw.ExemplarMemory, "selection", "herding"),
        (lambda: rw.PerClassBuffer(2), "per_class", -1),
        (rw.LossMaskPlugin, "head", "Multi"),
        (rw.InMemoryPlugin, "steps", 0),
        (rw.AccuracyMatrix, "head", "one"),
        (rw.UniformSelectionStrategy, "seed", 0.5),
    ],
)
def test_a_setter_refuses_what_the_constructor_refuses(make, name, value):
    holder = make()
    before = getattr(holder, name)
    with pytest.raises(ValueError, match=name):
        setattr(holder, name, value)
    assert getattr(holder, name) == before


@pytest.mark.parametrize(
    "event", ["before_training_exp", "after_forward", "after_training_exp"]
)
def test_ctrl_c_leaves_nothing_of_ours_in_the_strategy(event):
    rwalk, stop = rw.RWalkPlugin(), on(**{event: at_step(1, interrupt)})
    learner = strategy([rwalk, rw.ExemplarReplayPlugin(2), stop], noisy)
    rwalk.protect(learner.model, benchmark().valid_stream[0].dataset)
    plugins, criterion = list(learner.plugins), learner._criterion
    with pytest.raises(KeyboardInterrupt):
        learner.train(benchmark().train_stream)
    assert learner.plugins == plugins and learner._criterion is criterion
    assert "_train_exp" not in vars(learner)
    for layer in learner.model.modules():
        assert not layer._forward_pre_hooks and not layer._state_dict_hooks


def test_a_checkpoint_with_agem_resumes_exactly(tmp_path):
    stream, path = benchmark().train_stream, tmp_path / "strategy.pt"
    whole = strategy([AGEMPlugin(8, 4), rw.RWalkPlugin()])
    whole.train(stream[0])
    rw.save_checkpoint(whole, path)
    whole.train(stream[1])
    torch.manual_seed(5)
    resumed, done = maybe_load_checkpoint(strategy(), path)
    resumed.train(stream[done])
    assert gap(resumed, whole) == 0
