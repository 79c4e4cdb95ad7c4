import pytest
import torch
from helpers import (
    SGD,
    Heads,
    benchmark,
    gap,
    mlp,
    noisy,
    on,
    strategy,
    through_file,
    train,
    weights,
)
from oracle import Oracle, fisher_by_loop
from torch.nn import functional as F
from torch.utils.data import DataLoader

from rwalk_avalanche import PathIntegralPlugin, RWalk, RWalkPlugin

KNOWN = benchmark([range(6)]).valid_stream[0].dataset


def quadratic(model, strength, data=KNOWN):
    """The protection's term by hand, as a function of a model."""
    fisher = fisher_by_loop(model, lambda s: model(s[0][None])[0], list(data), False)
    top = max(values.max() for values in fisher.values())
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    return lambda now: strength * sum(
        (fisher[name] / top * (p - start[name]) ** 2).sum()
        for name, p in now.named_parameters()
    )


@pytest.mark.parametrize("strength", [0, 0.5])
def test_equals_the_term_added_by_hand_in_every_task_and_after_a_load(strength):
    first, loaded = RWalkPlugin(strength), RWalkPlugin(strength)
    s = strategy([loaded])
    first.protect(s.model, KNOWN, strength=2)
    loaded.load_state_dict(through_file(first.state_dict()))
    s.train(benchmark().train_stream, shuffle=False)

    term = quadratic(strategy().model, 2)
    by_hand = on(after_backward=lambda s: term(s.model).backward())
    assert gap(s, train([Oracle("rwalk", strength), by_hand])) < 1e-5
    assert gap(s, train([RWalkPlugin(strength)])) > 1e-2
    assert loaded.penalty(s.model) == pytest.approx(term(s.model).item(), rel=1e-4)


def test_a_second_call_adds_its_gradient_in_the_plain_loop():
    model = mlp()
    rwalk, terms = RWalk(model), []
    for data in KNOWN, KNOWN.subset(range(9)):
        rwalk.protect(DataLoader(data, 5), F.cross_entropy, strength=3)
        terms.append(quadratic(model, 3, data))
        for p in model.parameters():
            p.data += torch.randn_like(p) / 4
    expected = torch.autograd.grad(
        sum(term(model) for term in terms), model.parameters()
    )
    with rwalk.task(optimizer := SGD(model.parameters())):
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)


def test_changes_nothing_and_works_with_task_heads():
    s, plugin = strategy(model=noisy), PathIntegralPlugin()
    before, draws = {
        k: v.clone() for k, v in s.model.state_dict().items()
    }, torch.get_rng_state()
    plugin.protect(s.model, KNOWN)
    assert gap(s.model.state_dict(), before) == 0 and s.model.training
    assert torch.equal(draws, torch.get_rng_state()) and plugin.penalty(s.model) == 0

    stream = benchmark(tasks=[0, 1, 2]).train_stream
    moved = []
    for strength in 0, 3:
        s, plugin = train([], stream[:1], model=Heads), RWalkPlugin(0)
        start = weights(s)["trunk.0.weight"]
        plugin.protect(s.model, stream[0].dataset, strength=strength)
        s.plugins.insert(0, plugin)
        s.train(stream[1:], shuffle=False)
        moved.append((weights(s)["trunk.0.weight"] - start).norm())
    assert moved[1] < 0.8 * moved[0]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="has no samples"):
        RWalk(mlp()).protect([])
    with pytest.raises(ValueError, match="strength must be"):
        RWalk(mlp()).protect(KNOWN, strength=-1)
    with pytest.raises(ValueError, match="no finite gradient"):
        RWalk(mlp()).protect(KNOWN, lambda output, y: 0 * output.sum())
