"""The backward pass and the update, in the many forms that users give them."""

import copy
import pickle
from functools import partial

import pytest
import torch
from avalanche.training import Naive
from helpers import (
    ADAM,
    at_step,
    benchmark,
    benchmark_of,
    blobs,
    dataset,
    gap,
    growing,
    interrupt,
    mlp,
    on,
    strategy,
    train,
    weights,
)
from oracle import Oracle
from torch import nn
from torch.utils.checkpoint import checkpoint

from rwalk_avalanche import PathIntegralPlugin, RWalkPlugin
from rwalk_avalanche.regularisers.penalties.diagonal import DiagonalPenalty
from rwalk_avalanche.regularisers.running_statistics import (
    FISHER,
    PATH,
    RunningStatistics,
)

rwalk = partial(RWalkPlugin, 1.0, 0.9, 4)


def clip(s):
    nn.utils.clip_grad_norm_(s.model.parameters(), 0.3)


class Scaled(Naive):
    scale = 1024.0

    def backward(self):
        if not hasattr(self, "scaler"):
            self.scaler = torch.amp.GradScaler("cpu", self.scale, growth_interval=3)
        self.scaler.scale(self.loss).backward()

    def optimizer_step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class UnscaledAndClipped(Scaled):
    def backward(self):
        super().backward()
        self.scaler.unscale_(self.optimizer)
        clip(self)


class TwoHalves(Naive):
    def backward(self):
        (self.loss / 2).backward(retain_graph=True)
        (self.loss / 2).backward()


class ByHand(Naive):
    def backward(self):
        params = list(self.model.parameters())
        for p, g in zip(params, torch.autograd.grad(self.loss, params)):
            p.grad = g

    def optimizer_step(self):
        for p in self.model.parameters():
            p.data = p.data - 0.1 * p.grad


class Recomputed(Naive):
    def forward(self):
        return checkpoint(self.model[1:], self.model[0](self.mb_x), use_reentrant=True)


class AlsoInspects(Naive):
    def backward(self):
        params = list(self.model.parameters())
        torch.autograd.grad(self.loss, params, retain_graph=True)
        self.loss.backward(retain_graph=True)
        torch.autograd.grad(self.loss, params)


class CompiledAutograd(Naive):
    def backward(self):
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda loss: loss.backward(), backend="eager")(self.loss)


class NoAdaptationCallback(Naive):
    def _before_train_dataset_adaptation(self, **kwargs):
        pass


@pytest.mark.parametrize(
    "cls",
    [
        Scaled,
        TwoHalves,
        ByHand,
        Recomputed,
        AlsoInspects,
        CompiledAutograd,
        NoAdaptationCallback,
    ],
)
def test_equivalent_strategies_give_the_same_weights(cls):
    assert gap(train([rwalk()], cls=cls), train([rwalk()])) < 1e-5


def test_unscaling_and_clipping_inside_backward():
    expected = train([on(after_backward=clip), Oracle("rwalk", 1.0, 0.9, 4)])
    assert gap(train([rwalk()], cls=UnscaledAndClipped), expected) < 1e-5


def test_accumulated_gradients_give_the_oracles_weights():
    def sluggish(params):
        optimizer = torch.optim.SGD(params, lr=0.05)
        step, clear, calls = optimizer.step, optimizer.zero_grad, iter(range(1000))
        optimizer.zero_grad = lambda: None
        optimizer.step = lambda: next(calls) % 2 and (step(), clear())
        return optimizer

    expected = train([Oracle("rwalk", 1.0, 0.9, 4)], optimizer=sluggish)
    assert gap(train([rwalk()], optimizer=sluggish), expected) < 1e-5


def test_overflowing_loss_scale_in_half_precision():
    class Half(Scaled):
        scale = 2.0**22

        def forward(self):
            with torch.autocast("cpu", torch.float16):
                return super().forward().float()

    ours = rwalk()
    s = train([ours], cls=Half)
    assert s.scaler.get_scale() < Half.scale
    assert all(0 < f.max() < 10 for f in ours.fisher.values())


def drift(plugins, data, **options):
    s = train(plugins, data[:1], **options)
    start = weights(s)
    s.train(data[1], shuffle=False)
    return sum(
        (p - start[k]).abs().float().square().sum() for k, p in weights(s).items()
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_low_precision_weights_have_single_precision_state(dtype):
    data, ours = benchmark(dtype=dtype).train_stream, rwalk()
    options = dict(model=lambda: mlp().to(dtype))
    assert 0 < drift([ours], data, **options) < 0.8 * drift([], data, **options)
    assert ours.fisher["0.weight"].dtype == torch.float32


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 6, dtype=torch.cfloat)

    def forward(self, x):
        return self.layer(x + 1j * x.flip(1)).abs()


@pytest.mark.parametrize("model", [Complex, lambda: nn.LazyLinear(6)])
def test_unusual_parameters_are_protected(model):
    data = benchmark().train_stream
    assert 0 < drift([rwalk()], data, model=model) < 0.9 * drift([], data, model=model)


@pytest.mark.parametrize("sparse_only", [False, True])
def test_sparse_gradients_get_the_penalty(sparse_only):
    tasks = [blobs(range(6), seed=seed) for seed in range(3)]
    data = [dataset((x[:, 0] + 3).clamp(0, 7).long(), y) for x, y in tasks]
    options = dict(stream=benchmark_of(train=data).train_stream)
    sparse = partial(nn.Embedding, 8, 6, sparse=True)
    if sparse_only:
        options.update(model=sparse, optimizer=partial(torch.optim.SparseAdam, lr=0.05))
        assert gap(train([rwalk()], **options), train([], **options)) > 1e-2
    else:
        dense = train([rwalk()], model=partial(nn.Embedding, 8, 6), **options)
        assert gap(train([rwalk()], model=sparse, **options), dense) < 1e-6


def test_a_channels_last_model_gets_the_same_weights():
    def model(layout):
        layers = nn.Conv2d(1, 3, 1), nn.Conv2d(3, 3, (2, 1)), nn.Flatten()
        net = nn.Sequential(nn.Unflatten(1, (1, 5, 1)), *layers, nn.Linear(12, 6))
        return net.to(memory_format=layout)

    last = train([rwalk()], model=partial(model, torch.channels_last))
    assert (
        gap(last, train([rwalk()], model=partial(model, torch.contiguous_format)))
        < 1e-5
    )


def test_a_head_that_grows_during_periodic_evaluation():
    data, ours = benchmark(), rwalk()
    s = strategy([ours], model=growing, eval_every=1)
    s.train(data.train_stream[0], eval_streams=[data.test_stream])
    omega = ours.importance["2.classifier.weight"]
    assert omega.shape == (6, 7) and omega[:2].all() and not omega[2:].any()


def test_nan_weights_do_not_poison_the_state():
    ours = rwalk()
    spoil = at_step(5, lambda s: setattr(s, "loss", s.loss * torch.nan))
    s = train([ours, on(before_backward=spoil)], benchmark().train_stream[:1])
    assert s.model[0].weight.isnan().all()
    s.model.load_state_dict(mlp().state_dict())
    s.train(benchmark().train_stream[1])
    assert all(p.isfinite().all() for p in s.model.parameters())
    assert all(o.isfinite().all() and o.any() for o in ours.importance.values())


PLACES = ["before_forward", "before_backward", "after_backward", "before_update"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("make", [rwalk, PathIntegralPlugin])
def test_moving_on_after_an_interruption_ends_that_experience(make, place):
    data = benchmark().train_stream
    s = strategy([make(), on(**{place: at_step(6, interrupt)})])
    with pytest.raises(KeyboardInterrupt):
        s.train(data[0], shuffle=False)
    s.train(data[1], shuffle=False)
    stop = on(after_training_iteration=at_step(5, lambda s: s.stop_training()))
    assert gap(s, train([make(), stop], data[:2])) == 0
    assert len(s.plugins) == 5


def test_repeating_an_interrupted_experience_continues_it():
    class Interrupted(Naive):
        calls = 0

        def optimizer_step(self):
            super().optimizer_step()
            self.calls += 1
            if self.calls == 7:
                interrupt()

    first, ours, whole = benchmark().train_stream[0], *(
        PathIntegralPlugin() for _ in "ab"
    )
    s = strategy([ours], cls=Interrupted)
    with pytest.raises(KeyboardInterrupt):
        s.train(first, shuffle=False)
    s.train(first, shuffle=False)
    assert gap(s, train([whole], [first], train_epochs=3)) == 0
    assert ours.state_dict()["tasks"] == 1


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copied_strategy_trains_like_the_original(clone):
    data = benchmark().train_stream
    s = clone(train([rwalk()], data[:1], optimizer=ADAM))
    s.train(data[1:], shuffle=False)
    assert gap(s, train([rwalk()], optimizer=ADAM)) == 0


def test_a_step_never_reads_a_value_from_an_accelerator():
    """Meta tensors have no values, so anything that would wait for a GPU raises."""
    params = {"w": torch.ones(3, 2, device="meta"), "b": torch.ones(3, device="meta")}
    state, scale = RunningStatistics(FISHER + PATH), torch.ones((), device="meta")
    penalty = DiagonalPenalty()
    state.bind(params)
    penalty.bind(params, None)
    grads = [torch.ones_like(params["w"]), None]
    for _ in range(2):
        state.set_gradient(grads)
        assert penalty.add_gradient(grads, scale).is_meta
        state.begin_step(scale)
        state.end_step()
    state.update_fisher(0.9)
    state.add_riemannian_score(state.window_fisher(), 1e-3, 1)
    assert state.buffers["score"].is_meta


def test_the_accelerator_path_computes_what_the_cpu_path_does(monkeypatch):
    def run():
        spoil = at_step(16, lambda s: setattr(s, "loss", s.loss * torch.nan))
        return train([rwalk(), on(before_backward=spoil)], cls=Scaled)

    expected = run()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert gap(run(), expected) < 1e-5


def test_a_strategy_that_skips_the_callbacks_is_refused():
    class Silent(Naive):
        def _before_update(self, **kwargs):
            pass

    with pytest.raises(ValueError, match="RWalkPlugin saw no step.*Silent trains"):
        train([rwalk()], cls=Silent)
