"""Optimizers and devices that once gave a wrong penalty, through both drivers."""

import pickle
from functools import partial

import pytest
import torch
from avalanche.training import Naive
from helpers import SGD, benchmark, blobs, gap, mlp, noisy, on, strategy, train, weights
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from rwalk_avalanche import EWCPlusPlus, RWalk, RWalkPlugin
from rwalk_avalanche.regularisers.running_statistics import FISHER, RunningStatistics

KNOWN = TensorDataset(*blobs(range(6)))


def step(model, optimizer, task=0, **zeroing):
    x, y = blobs([2 * task, 2 * task + 1])
    optimizer.zero_grad(**zeroing)
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def around(rwalk, s):
    for experience in benchmark().train_stream:
        with rwalk.task(s.optimizer):
            s.train(experience, shuffle=False)
    return s


@pytest.mark.parametrize("driver", ["plugin", "loop"])
def test_maximising_minus_the_loss_is_minimising_it(driver):
    options = dict(
        optimizer=partial(SGD, maximize=True),
        criterion=lambda logits, y: -F.cross_entropy(logits, y),
    )
    if driver == "plugin":
        found = train([RWalkPlugin(1)], **options)
    else:
        found = around(RWalk((s := strategy(**options)).model, 1), s)
    assert gap(found, train([RWalkPlugin(1)])) < 1e-6


def test_zeroed_gradients_are_missing_ones():
    def run(**zeroing):
        torch.manual_seed(0)
        heads = nn.ModuleList([nn.Linear(5, 6), nn.Linear(5, 6)])
        rwalk, optimizer = RWalk(heads, delta_t=2), SGD(heads.parameters())
        for task, head in enumerate(heads):
            with rwalk.task(optimizer):
                for _ in range(5):
                    step(head, optimizer, task, **zeroing)
        return rwalk.importance

    assert gap(run(set_to_none=False), run()) == 0


def test_a_second_optimizer_is_refused_unless_it_has_a_regulariser():
    model = mlp()
    first, second = SGD(model[0].parameters()), SGD(model[2].parameters())
    rwalk, other = RWalk(model), RWalk(model)
    with rwalk.task(first), other.task(second):
        step(model, first)
        second.step()
    assert rwalk.importance["0.weight"].any() and other.importance["2.weight"].any()
    with pytest.raises(ValueError, match="trains '2.weight'"), rwalk.task(first):
        step(model, first)
        second.step()

    s = strategy(
        [RWalkPlugin(), on(after_update=lambda s: second.step())], lambda: model
    )
    s.optimizer = first
    s.make_optimizer = lambda **_: None
    with pytest.raises(ValueError, match="a second optimizer trains '2.weight'"):
        s.train(benchmark().train_stream)


def test_weights_that_change_without_a_step_are_refused():
    rwalk = RWalk(model := mlp())
    block = rwalk.task(SGD(model.parameters()))
    with pytest.raises(ValueError, match="yet the weights changed"), block:
        step(model, SGD(model.parameters()))


class WithClosure(Naive):
    def optimizer_step(self):
        def closure():
            self.optimizer.zero_grad()
            loss = F.cross_entropy(self.model(self.mb_x), self.mb_y)
            loss.backward()
            return loss

        self.optimizer.step(closure)


def test_a_plugin_refuses_a_closure_and_its_advice_works():
    with pytest.raises(ValueError, match="WithClosure runs a backward pass inside"):
        train([RWalkPlugin(1)], cls=WithClosure)
    s = strategy(cls=WithClosure)
    assert gap(around(RWalk(s.model, 1), s), train([RWalkPlugin(1)])) < 1e-6


def test_statistics_follow_a_model_to_another_device_inside_a_window():
    statistics = RunningStatistics(FISHER)
    statistics.bind({"w": torch.ones(2)})
    statistics._finite_steps = torch.tensor(1)  # as an accelerator leaves it
    statistics.bind({"w": torch.ones(2, device="meta")})
    assert statistics._finite_steps.is_meta and statistics.buffers["fisher"].is_meta


def test_two_devices_are_refused():
    model = mlp(head=nn.Linear(7, 6, device="meta"))
    with pytest.raises(ValueError, match="must be on one device"):
        RWalk(model).task(SGD(model.parameters())).__enter__()


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}]
)
@pytest.mark.parametrize("strength", [30, 1e6])
def test_sgd_reaches_the_minimum_of_the_protected_loss(strength, options):
    model = nn.Linear(5, 6).double()
    ewc, (x, y) = EWCPlusPlus(model), blobs([0, 1], dtype=torch.double)
    ewc.protect(TensorDataset(*blobs(range(6), dtype=torch.double)), strength=strength)
    with ewc.task(optimizer := SGD(model.parameters(), **options)):
        for _ in range(300):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    with ewc.task(optimizer := SGD(model.parameters(), lr=0)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()  # which leaves the whole gradient, undivided, in .grad
    assert max(p.grad.abs().max() for p in model.parameters()) < 1e-4


@pytest.mark.parametrize("driver", ["plugin", "loop"])
def test_protect_keeps_the_statistics_of_batch_norm(driver):
    s = strategy(model=lambda: mlp(nn.BatchNorm1d(7)))
    s.model(KNOWN.tensors[0])
    layer, before = s.model[1], s.model[1].running_var.clone()
    if driver == "loop":
        (rwalk := RWalk(s.model, 0)).protect(KNOWN)
        around(rwalk, s)
    else:
        (rwalk := RWalkPlugin(0)).protect(s.model, KNOWN)
        s.plugins.insert(0, rwalk)
        s.train(benchmark().train_stream)
    assert layer.running_var.equal(before) and layer.bias.any()
    assert layer.training and not layer._forward_pre_hooks


def test_a_model_that_is_saved_inside_a_task_names_nothing_of_ours():
    rwalk = RWalk(noisy())
    rwalk.protect(KNOWN)
    with rwalk.task(optimizer := SGD(rwalk.model.parameters())):
        step(rwalk.model, optimizer)
        saved, before = pickle.dumps(rwalk.model), weights(rwalk)
    copy = pickle.loads(saved).train()
    copy.load_state_dict(copy.state_dict())
    copy(KNOWN.tensors[0])
    assert b"rwalk_avalanche._base" not in saved and copy[1].running_mean.any()
    assert gap(dict(copy.named_parameters()), before) == 0
