"""The plain-loop driver against the plugins, and in the loops that people write."""

import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from helpers import ADAM, SGD, benchmark, gap, mlp, noisy, through_file, train
from oracle import fisher_by_loop
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler

from rwalk_avalanche import (
    EWCPlusPlus,
    EWCPlusPlusPlugin,
    PathIntegral,
    PathIntegralPlugin,
    RWalk,
    RWalkPlugin,
)

TASKS = [experience.dataset for experience in benchmark().train_stream]
rwalk = partial(RWalk, ewc_lambda=1.0, delta_t=4)


def batches(data, size=4):
    return [(x, y) for x, y, _ in DataLoader(data, size, generator=torch.Generator())]


def plain_step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def run(step=plain_step, make=rwalk, optimizer=ADAM, with_data=False):
    torch.manual_seed(0)
    regulariser = make(mlp())
    optimizer = optimizer(regulariser.model.parameters())
    for data in TASKS:
        with regulariser.task(optimizer, data if with_data else None):
            for x, y in batches(data) * 2:
                step(regulariser.model, optimizer, x, y)
    return regulariser


@pytest.mark.parametrize("optimizer", [SGD, ADAM])
@pytest.mark.parametrize(
    "driver, plugin, arguments",
    [
        (RWalk, RWalkPlugin, dict(ewc_lambda=1, delta_t=4)),
        (RWalk, RWalkPlugin, dict(ewc_lambda=1, fisher="exact")),
        (EWCPlusPlus, EWCPlusPlusPlugin, dict(ewc_lambda=1, fisher="empirical")),
        (PathIntegral, PathIntegralPlugin, dict(si_lambda=0.05)),
    ],
)
def test_gives_the_plugins_weights(driver, plugin, arguments, optimizer):
    ours = run(make=partial(driver, **arguments), optimizer=optimizer, with_data=True)
    theirs = plugin(**arguments)
    assert gap(ours, train([theirs], optimizer=optimizer)) < 1e-6
    assert gap(ours, train([], optimizer=optimizer)) > 1e-3
    assert gap(ours.importance, theirs.importance) < 1e-5
    assert ours.penalty() == pytest.approx(theirs.penalty(), rel=1e-4)


def accumulating(model, optimizer, x, y):
    for part, labels in zip(x.chunk(2), y.chunk(2)):
        (F.cross_entropy(model(part), labels) / 2).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def with_closure(model, optimizer, x, y, keyword=False):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    return optimizer.step(closure=closure) if keyword else optimizer.step(closure)


class CallsItsParent(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("optimizer", [ADAM, partial(CallsItsParent, lr=0.02)])
@pytest.mark.parametrize(
    "step",
    [plain_step, accumulating, with_closure, partial(with_closure, keyword=True)],
)
def test_equivalent_loops_give_the_same_weights(step, optimizer):
    assert gap(run(), run(step, optimizer=optimizer)) < 1e-4


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_and_the_steps_that_it_skips(fused):
    scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=3)

    def scaled(model, optimizer, x, y):
        for factor in [torch.inf, 1] if y[0] % 2 else [1]:
            optimizer.zero_grad()
            scaler.scale(factor * F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()

    ours, expected = run(scaled, optimizer=partial(ADAM, fused=fused)), run()
    assert gap(ours, expected) < 1e-4 and gap(ours.fisher, expected.fisher) < 1e-4


def test_lbfgs_minimises_the_penalised_loss():
    model, (first, second) = nn.Linear(5, 6), (batches(d, 99)[0] for d in TASKS[:2])
    regulariser = EWCPlusPlus(model, 5)
    with regulariser.task(optimizer := SGD(model.parameters())):
        plain_step(model, optimizer, *first)
    anchor = {name: p.detach().clone() for name, p in model.named_parameters()}
    omega = regulariser.importance
    optimizer = torch.optim.LBFGS(
        model.parameters(), 1, 200, line_search_fn="strong_wolfe"
    )
    with regulariser.task(optimizer):
        with_closure(model, optimizer, *second)
    loss = F.cross_entropy(model(second[0]), second[1])
    for name, p in model.named_parameters():
        loss = loss + 5 * (omega[name] * (p - anchor[name]) ** 2).sum()
    assert (
        max(g.abs().max() for g in torch.autograd.grad(loss, model.parameters())) < 1e-3
    )


def test_clipping_comes_before_g_and_the_penalty():
    model = nn.Linear(5, 6)
    regulariser, optimizer = EWCPlusPlus(model, 1, 1, 1), SGD(model.parameters())
    with regulariser.task(optimizer):
        x, y = batches(TASKS[0])[0]
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    total = sum(fisher.sum() for fisher in regulariser.fisher.values())
    assert total == pytest.approx(0.01**2, rel=1e-3)


def test_new_heads_are_protected_and_unused_ones_keep_their_importance():
    model = nn.ModuleDict({"trunk": nn.Linear(5, 5)})
    regulariser, fishers = rwalk(model), []
    for k, data in enumerate(TASKS):
        optimizer = SGD(model.trunk.parameters())
        with regulariser.task(optimizer):
            head = model[f"head{k}"] = nn.Linear(5, 6)
            optimizer.add_param_group({"params": head.parameters()})
            for x, y in batches(data):
                plain_step(nn.Sequential(model.trunk, head), optimizer, x, y)
        fishers.append(regulariser.fisher["head0.weight"])
    assert fishers[0].any() and torch.equal(fishers[0], fishers[2])
    assert all(omega.any() for omega in regulariser.importance.values())


@pytest.mark.parametrize("clone", ["same", "state", "pickle"])
def test_an_exception_leaves_the_task_open_and_no_hook(clone):
    torch.manual_seed(0)
    regulariser = rwalk(mlp())
    for data in TASKS:
        optimizer, todo = SGD(regulariser.model.parameters()), batches(data) * 2
        with pytest.raises(ZeroDivisionError), regulariser.task(optimizer):
            for x, y in todo[:6]:
                plain_step(regulariser.model, optimizer, x, y)
            optimizer.step(lambda: 1 / 0)
        assert not optimizer._optimizer_step_pre_hooks
        assert not optimizer._optimizer_step_post_hooks
        if clone == "state":
            state = through_file(regulariser.state_dict())
            regulariser = rwalk(regulariser.model)
            regulariser.load_state_dict(state)
        elif clone == "pickle":
            regulariser = pickle.loads(pickle.dumps(regulariser))
        with regulariser.task(optimizer := SGD(regulariser.model.parameters())):
            for x, y in todo[6:]:
                plain_step(regulariser.model, optimizer, x, y)
    assert gap(regulariser, run(optimizer=SGD)) == 0


def test_the_fisher_respects_a_loaders_sampler():
    model = noisy()
    regulariser = EWCPlusPlus(model, fisher="empirical")
    loader = DataLoader(TASKS[0], 4, sampler=SubsetRandomSampler(range(6)))
    with regulariser.task(optimizer := SGD(model.parameters()), loader):
        plain_step(model, optimizer, *batches(TASKS[0])[0])
    assert model.training
    samples = list(TASKS[0])[:6]
    expected = fisher_by_loop(
        model.eval(), lambda s: model(s[0][None])[0], samples, False
    )
    assert gap(regulariser.fisher, expected) < 1e-5


def test_misuse_is_named():
    model = mlp()
    regulariser, optimizer = rwalk(model), SGD(model.parameters())
    with pytest.warns(UserWarning, match="saw no step"), regulariser.task(optimizer):
        nested = regulariser.task(optimizer)
        with pytest.raises(ValueError, match="cannot be nested"):
            nested.__enter__()
    with pytest.raises(ValueError, match="needs a torch optimizer"):
        regulariser.task(model).__enter__()
    with pytest.raises(ValueError, match=r"needs samples: task\(optimizer, data\)"):
        RWalk(model, fisher="exact").task(optimizer).__enter__()
    with pytest.raises(ValueError, match="model must be"):
        RWalk(0.1)


def test_the_core_does_not_import_avalanche():
    code = "import sys; from rwalk_avalanche import RWalk; "
    code += "sys.exit('avalanche' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
