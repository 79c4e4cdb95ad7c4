"""The three regularisers against the oracle and against plain Naive."""

import random
from functools import partial

import pytest
import torch
from avalanche.benchmarks.scenarios.dataset_scenario import DatasetExperience
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training.plugins import LwFPlugin
from helpers import (
    ADAM,
    SGD,
    Heads,
    at_step,
    benchmark,
    gap,
    growing,
    mlp,
    noisy,
    on,
    strategy,
    train,
)
from oracle import Oracle
from torch import nn

from rwalk_avalanche import EWCPlusPlusPlugin, PathIntegralPlugin, RWalkPlugin

KINDS = ["rwalk", "ewc", "pi"]


@pytest.fixture(autouse=True)
def _float64():
    torch.set_default_dtype(torch.float64)  # heads that grow take the default
    yield
    torch.set_default_dtype(torch.float32)


LAMBDA = {"rwalk": 0.5, "ewc": 0.5, "pi": 0.05}  # all stable under SGD


def plugin(kind, strength=None, alpha=0.8, delta_t=4):
    strength = LAMBDA[kind] if strength is None else strength
    if kind == "pi":
        return PathIntegralPlugin(strength)
    cls = RWalkPlugin if kind == "rwalk" else EWCPlusPlusPlugin
    return cls(strength, alpha, delta_t)


def stream(**options):
    return benchmark(dtype=torch.float64, **options).train_stream


def agree(kind, others=list, args=None, data=None, **options):
    """Check weights and Ω against the oracle, and that the penalty had an effect."""
    data, args = data or stream(), args or (LAMBDA[kind], 0.8, 4)
    ours, oracle = plugin(kind, *args), Oracle(kind, *args)
    trained = train([ours, *others()], data, **options)
    assert gap(trained, train([*others(), oracle], data, **options)) < 1e-6
    for name, omega in ours.importance.items():
        torch.testing.assert_close(omega, oracle.omega[name], atol=1e-6, rtol=1e-6)
    assert gap(trained, train(others(), data, **options)) > 1e-4
    return ours, oracle


class Odd(nn.Module):
    """A shared layer, one that only some batches use, and one that none does."""

    def __init__(self):
        super().__init__()
        self.net, self.idle = mlp(), nn.Linear(2, 2)
        self.twice, self.sometimes = nn.Linear(5, 5), nn.Linear(5, 5)
        self.alias = self.twice

    def forward(self, x):
        h = self.alias(self.twice(x).tanh())
        return self.net(h + self.sometimes(x) if x[0, 0] > 0 else h)


def freeze_for_a_task(s, k):
    s.model[0].requires_grad_(k != 1)


def thaw_late(s, k):
    s.model[0].requires_grad_(k > 0)


def still_at_first(s, k):
    s.optimizer.param_groups[0]["lr"] = 0.1 if k else 0.0


def replace_head(s, k):
    s.model[-1] = nn.Linear(7, 6)


SETUPS = {
    "sgd": {},
    "adam": dict(optimizer=ADAM),
    "momentum and decay": dict(optimizer=partial(SGD, momentum=0.9, weight_decay=0.01)),
    "dropout and batch norm": dict(model=noisy),
    "growing head": dict(model=growing, optimizer=ADAM),
    "replaced head": dict(before=replace_head),
    "shared and unused": dict(model=Odd, optimizer=ADAM),
    "frozen for a task": dict(before=freeze_for_a_task),
    "thawed late": dict(before=thaw_late),
    "motionless first task": dict(before=still_at_first),
    "periodic evaluation": dict(eval_every=3, peval_mode="iteration"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("setup", SETUPS)
def test_weights_equal_the_oracle(kind, setup):
    agree(kind, **SETUPS[setup])


@pytest.mark.parametrize("kind", KINDS)
def test_heads_that_appear_and_return(kind):
    data = stream(groups=[(0, 1)] * 4, tasks=[0, 1, 0, 1])
    ours, _ = agree(kind, data=data, model=Heads, optimizer=ADAM)
    assert ours.importance["heads.classifiers.1.classifier.weight"].any()


@pytest.mark.parametrize("seed", range(8))
def test_random_arguments_and_sizes(seed):
    draw = random.Random(seed)
    args = draw.uniform(0.1, 1), draw.choice([1, draw.random()]), draw.randint(1, 12)
    ours, oracle = agree("rwalk", args=args, data=stream(each=draw.randint(3, 15)))
    assert gap(ours.fisher, oracle.F) < 1e-9
    assert gap(ours.score, oracle.S) < 1e-6
    assert all(o.min() >= 0 and o.max() <= 2 + 1e-9 for o in ours.importance.values())


def test_empty_and_one_step_experiences():
    sizes = [0, 1, 0, 14, 14]
    data = [stream(groups=[(0, 1)] * 5, each=n)[k] for k, n in enumerate(sizes)]
    agree("rwalk", data=data)


def test_experiences_outside_any_stream():
    s = strategy([plugin("rwalk")])
    for experience in stream():
        bare = DatasetExperience(dataset=experience.dataset)
        s.train(bare, eval_streams=[], shuffle=False)
    assert gap(s, train([plugin("rwalk")], stream())) == 0


def clip():
    return [
        on(after_backward=lambda s: nn.utils.clip_grad_norm_(s.model.parameters(), 0.3))
    ]


def shrink():
    edit = lambda s: [p.data.mul_(0.98) for p in s.model.parameters()]  # noqa: E731
    return [on(after_training_iteration=edit, before_update=edit)]


def reweigh():
    return [on(before_backward=lambda s: setattr(s, "loss", s.loss * 0.5))]


def stop_early():
    return [on(after_training_iteration=at_step(5, lambda s: s.stop_training()))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "others", [clip, shrink, reweigh, stop_early, lambda: [LwFPlugin()]]
)
def test_beside_other_plugins_in_either_order(kind, others):
    agree(kind, others)
    first = train([plugin(kind), *others()], stream())
    assert gap(first, train([*others(), plugin(kind)], stream())) == 0


def test_two_regularisers_in_either_order():
    first = train([plugin("ewc"), plugin("pi")], stream())
    assert gap(first, train([plugin("pi"), plugin("ewc")], stream())) < 1e-12
    assert gap(first, train([plugin("pi")], stream())) > 1e-4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_skipped_bad_step_is_left_out(kind, bad):
    def others():
        def guard(s):
            if not s.loss.isfinite().all():
                s.optimizer.zero_grad()

        spoil = at_step(16, lambda s: setattr(s, "loss", s.loss * bad))
        return [on(before_backward=spoil, before_update=guard)]

    agree(kind, others)


@pytest.mark.parametrize("kind", KINDS)
def test_logged_loss_and_readout_have_the_penalty(kind):
    extra, read, ours = [], [], plugin(kind)

    def spy(s):
        extra.append((s.loss - s.criterion()).item())
        read.append(ours.penalty())

    train([on(after_training_iteration=spy), ours], stream())
    oracle = Oracle(kind, LAMBDA[kind], 0.8, 4)
    train([oracle], stream())
    assert max(oracle.penalties) > 1e-3
    assert extra == pytest.approx(oracle.penalties, abs=1e-9)
    assert read == pytest.approx(oracle.penalties, abs=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_the_penalty_at_a_model_is_that_of_its_distance_from_the_anchor(kind):
    ours = plugin(kind)
    trained = train([ours], stream())
    assert ours.penalty(trained.model) == 0
    trained.model[0].bias.data += 2
    by_hand = LAMBDA[kind] * 4 * ours.importance["0.bias"].sum().item()
    assert ours.penalty(trained.model) == pytest.approx(by_hand)


@pytest.mark.parametrize("kind", KINDS)
def test_plain_naive_at_lambda_zero_and_in_the_first_experience(kind):
    options = dict(model=noisy, optimizer=ADAM)
    for ours, data in (plugin(kind, 0), stream()), (plugin(kind), stream()[:1]):
        trained, plain = train([ours], data, **options), train([], data, **options)
        assert gap(trained.model.state_dict(), plain.model.state_dict()) == 0


def test_one_pass_a_step_and_nothing_left_behind():
    s, calls = strategy([plugin("rwalk")], model=noisy), []
    before = list(s.plugins), set(vars(s))
    s.model[0].register_forward_hook(lambda m, *_: calls.append(m.training))
    s.model[0].weight.register_hook(lambda _: calls.append("backward"))
    s.plugins.insert(0, on(before_training_exp=lambda s: s.model[1].eval()))
    s.train(stream())
    assert calls == [True, "backward"] * 42
    assert not s.model[1].training and s.model[2].training
    assert (s.plugins[1:], set(vars(s))) == before


def test_the_clock_is_not_used():
    def scramble(s):
        s.clock.train_iterations = s.clock.train_exp_counter = 0
        s.clock.train_exp_iterations = 3

    scrambled = train([on(before_forward=scramble), plugin("rwalk")], stream())
    assert gap(scrambled, train([plugin("rwalk")], stream())) == 0


def test_a_removed_head_is_protected_when_it_comes_back():
    ours, spare = plugin("pi"), {}

    def swap(s, k):
        if k == 1:
            spare["omega"], spare["head"] = ours.importance["2.weight"], s.model.pop(2)
            s.model.add_module("other", nn.Linear(7, 6))
        elif k == 2:
            del s.model.other
            s.model.add_module("2", spare["head"])
            assert spare["omega"].any()
            assert torch.equal(ours.importance["2.weight"], spare["omega"])
            s.model[2].weight.data += 1
            assert ours.penalty(s.model) == pytest.approx(0.05 * spare["omega"].sum())

    train([ours], stream(), before=swap)


def test_a_head_replaced_by_a_smaller_one_starts_afresh():
    ours = plugin("rwalk")
    s = train([ours], stream()[:1])
    s.model[2] = nn.Linear(7, 4)
    assert ours.penalty(s.model) == 0
    s.train(stream()[1])
    assert ours.importance["2.weight"].shape == (4, 7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [4, 8])  # 4 divides the 28 samples evenly
def test_online_streams_consolidate_at_known_boundaries(kind, size):
    online, whole = plugin(kind), plugin(kind)
    s = strategy([online], train_epochs=1)
    parts = split_online_stream(stream(), size, False, access_task_boundaries=True)
    s.train(parts, eval_streams=[], shuffle=False)
    assert gap(s, train([whole], stream(), train_epochs=1)) < 1e-12
    assert gap(online.importance, whole.importance) < 1e-12


def test_online_streams_without_boundaries_consolidate_at_each_part():
    parts = list(split_online_stream(stream(), 8, shuffle=False))
    agree("rwalk", data=parts, train_epochs=1)


@pytest.mark.parametrize(
    "cls, name, value",
    [
        *(
            (RWalkPlugin, "ewc_lambda", v)
            for v in (-1, torch.nan, torch.inf, "1", None)
        ),
        *((EWCPlusPlusPlugin, "ewc_alpha", v) for v in (-0.1, 1.5, torch.nan)),
        *((RWalkPlugin, "delta_t", v) for v in (0, 2.5, True)),
        (RWalkPlugin, "eps", 0),
        (RWalkPlugin, "fisher", "true"),
        (EWCPlusPlusPlugin, "fisher_samples", 0),
        (PathIntegralPlugin, "si_lambda", -2),
    ],
)
def test_bad_arguments_are_named(cls, name, value):
    with pytest.raises(ValueError, match=f"{name} .*got {value!r}"):
        cls(**{name: value})


@pytest.mark.parametrize("kind, name", [("rwalk", "ewc"), ("pi", "si")])
@pytest.mark.parametrize("strength", [30, 1e30])  # huge weights, and NaN
def test_divergence_names_lambda(kind, name, strength):
    ours = plugin(kind, strength)
    with pytest.warns(RuntimeWarning, match=f"diverged with {name}_lambda=(30|1e.30)"):
        train([ours], stream()[:2])
    saved = ours.state_dict()["tensors"].values()
    assert all(t.isfinite().all() for field in saved for t in field.values())


def test_no_warning_when_a_large_lambda_is_stable(recwarn):
    train([plugin("rwalk", 1e6)], stream(), optimizer=ADAM)
    assert not [w for w in recwarn if "diverged" in str(w.message)]
