"""The penalty in training: its value, its gradient, and all that it works with."""

import pickle
from functools import partial

import dense
import pytest
import torch
from helpers import (
    ADAM,
    SGD,
    Heads,
    Recurrent,
    benchmark,
    gap,
    growing,
    mlp,
    noisy,
    on,
    through_file,
    train,
)
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset
from transformers.pytorch_utils import Conv1D

from rwalk_avalanche import (
    EWCPlusPlus,
    EWCPlusPlusPlugin,
    ExemplarReplayPlugin,
    GaussianReplayPlugin,
    LossMaskPlugin,
    RWalk,
    RWalkPlugin,
)
from rwalk_avalanche.curvature import factors

Plugin = partial(RWalkPlugin, fisher="kronecker")
PIXELS = torch.randn(24, 2, 4, 4, generator=torch.Generator().manual_seed(0))
IMAGES = TensorDataset(PIXELS.double(), torch.arange(24) % 3)


@pytest.fixture(params=["whole", "low rank"])
def rank(request, monkeypatch):
    if request.param == "low rank":
        for name in "_OUTPUT_RANK", "_INPUT_RANK", "_LORA_RANK":
            monkeypatch.setattr(factors, name, 2)
        monkeypatch.setattr(factors, "_WIDEST_WHOLE", 0)


def network():
    layers = [nn.Conv2d(2, 6, 3), nn.Tanh(), nn.Flatten(), nn.LayerNorm(24)]
    layers += [Conv1D(7, 24), nn.Tanh(), nn.Linear(7, 3, bias=False)]
    return nn.Sequential(*layers).double().to(memory_format=torch.channels_last)


def with_lora(model, **options):
    config = LoraConfig(r=2, lora_alpha=3, target_modules=["0", "4", "6"], **options)
    return get_peft_model(model, config).double()


def task(holder, optimizer=ADAM, data=IMAGES, steps=5):
    model = holder.model
    optimizer = optimizer(model.parameters())
    with holder.task(optimizer, data):
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(data.tensors[0]), data.tensors[1]).backward()
            optimizer.step()


def assert_steps_have_the_dense_gradient(holder, between=lambda: None):
    model, states = holder.model, holder.state_dict()["penalties"]
    trained = [p for p in model.parameters() if p.requires_grad]
    with holder.task(optimizer := torch.optim.Adam(trained, 0), IMAGES):
        for _ in range(2):
            for parameter in trained:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            weights = [holder.ewc_lambda, *[1] * len(states)]
            value = sum(
                w * dense.value(part, model) for w, part in zip(weights, states)
            )
            expected = torch.autograd.grad(value, trained, materialize_grads=True)
            torch.testing.assert_close([p.grad for p in trained], list(expected))
            for ours in holder.penalty(), holder.penalty(model):
                assert ours == pytest.approx(value.item(), rel=1e-9) and ours > 1e-4
            between()


@pytest.mark.parametrize("kind", [RWalk, EWCPlusPlus])
def test_value_and_gradient_are_those_of_the_dense_product(kind, rank):
    holder = kind(network(), 0.7, fisher="kronecker")
    holder.protect(IMAGES, strength=2)
    task(holder), task(holder)
    assert list(dense.blocks_of(holder)) == ["0", "4", "6"]
    assert_steps_have_the_dense_gradient(holder)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("bias", ["none", "lora_only"])
def test_lora_is_held_by_its_whole_change_of_weight(bias, rank):
    rwalk = RWalk(with_lora(network(), bias=bias), 0.7, fisher="kronecker")
    rwalk.protect(IMAGES, strength=2)
    task(rwalk)

    def merge_and_start_again():
        for layer in rwalk.model.modules():
            if hasattr(layer, "lora_B"):
                layer.base_layer.weight.data += layer.get_delta_weight("default")
                layer.lora_B["default"].weight.data.zero_()

    assert_steps_have_the_dense_gradient(rwalk, merge_and_start_again)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Already found")
def test_a_merge_and_a_new_adapter_leave_the_penalty_as_it_is():
    rwalk = RWalk(with_lora(network()), fisher="kronecker")
    rwalk.protect(IMAGES)
    task(rwalk)
    before = rwalk.penalty(rwalk.model)
    plain = rwalk.model.merge_and_unload()
    assert rwalk.penalty(plain) == pytest.approx(before) and before > 1e-5
    rwalk.model = with_lora(plain)
    assert rwalk.penalty(rwalk.model) == pytest.approx(before)
    assert_steps_have_the_dense_gradient(rwalk)


@pytest.mark.parametrize("protects", [True, False])
def test_a_renamed_model_is_refused(protects):
    rwalk = RWalk(network(), fisher="kronecker")
    rwalk.protect(IMAGES) if protects else task(rwalk)
    rwalk.model = nn.Sequential(rwalk.model)
    with pytest.raises(ValueError, match="wrapping"):
        task(rwalk)


@pytest.mark.parametrize("model, tasks", [(growing, None), (Heads, [0, 1, 2])])
def test_growing_and_new_heads_are_held_and_their_new_rows_are_free(model, tasks):
    plugin, losses = Plugin(3), []

    def compare(s):
        (state,) = plugin.state_dict()["penalties"]
        expected = 3 * dense.value(state, s.model) + torch.zeros(())
        losses.append((plugin.penalty(), expected.item()))

    s = train(
        [plugin, on(after_backward=compare)],
        benchmark(tasks=tasks).train_stream,
        model=model,
    )
    ours, expected = zip(*losses)
    assert ours == pytest.approx(expected, rel=1e-4) and max(ours) > 1e-3
    for name, parameter in s.model.named_parameters():
        assert plugin.importance[name].shape == parameter.shape
        assert plugin.fisher[name][-1].all()


def test_under_a_mask_each_task_holds_only_its_own_logits():
    plugin = EWCPlusPlusPlugin(fisher="kronecker")
    data = benchmark().train_stream[:2]
    train(
        [plugin, LossMaskPlugin("multi"), ExemplarReplayPlugin(3, mixing="pooled")],
        data,
    )
    outputs = dense.dense_factor(*dense.blocks_of(plugin)["2"]["outputs"])
    pair = torch.ones(2, 2)
    assert outputs.ne(0).equal(torch.block_diag(pair, pair, 0 * pair).bool())


def test_rwalk_adds_its_score_to_the_fisher():
    ours, diagonal = Plugin(), RWalkPlugin(ewc_alpha=1)
    for plugin in ours, diagonal:
        train([plugin], benchmark().train_stream[:1])
    assert gap(ours.score, diagonal.score) < 1e-4
    largest = max(part.max() for part in ours.score.values())
    weight = {"0": 0.1, "2": 10}  # the hidden layer, and the head
    expected = {
        n: ours.fisher[n] + weight[n[0]] * s / largest for n, s in ours.score.items()
    }
    assert gap(ours.importance, expected) < 1e-5


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(
            nn.Sequential(nn.Flatten(), nn.Linear(32, 3)).double()
        ),
        lambda: with_lora(network(), use_dora=True),
    ],
)
def test_scripts_and_other_adapters_are_factored_by_their_own_weights(make):
    task(ewc := EWCPlusPlus(make(), fisher="kronecker"))
    task(ewc)
    names = {name for b in dense.blocks_of(ewc).values() for name in b["names"]}
    trained = [(n, p) for n, p in ewc.model.named_parameters() if p.requires_grad]
    assert {n for n, p in trained if p.ndim > 1} <= names and ewc.penalty() > 0


def test_layers_of_one_form_have_the_dense_gradient(rank):
    alike = [part for _ in range(3) for part in (nn.Tanh(), nn.Linear(6, 6))]
    model = nn.Sequential(nn.Flatten(), nn.Linear(32, 6), *alike, nn.Linear(6, 3))
    task(rwalk := RWalk(model.double(), 0.7, fisher="kronecker"))
    assert_steps_have_the_dense_gradient(rwalk)


class Unusual(nn.Module):
    """It has a sparse embedding, and a complex weight."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 4, sparse=True)
        self.mix = nn.Parameter(torch.randn(3, 4, dtype=torch.cfloat))

    def forward(self, tokens):
        return (self.words(tokens).cfloat() @ self.mix.T).abs()


def test_sparse_and_complex_weights_are_held_under_sgd():
    def drift(strength):
        torch.manual_seed(0)
        rwalk, tokens = RWalk(Unusual(), strength, fisher="kronecker"), torch.arange(5)
        task(rwalk, SGD, TensorDataset(tokens, tokens % 3))
        assert dense.blocks_of(rwalk).keys() == {"words", "mix"}
        before = rwalk.model(tokens).log_softmax(1)
        task(rwalk, SGD, TensorDataset(tokens, 2 - tokens % 3), steps=20)
        return (rwalk.model(tokens).log_softmax(1) - before).abs().max()

    assert drift(100) < 0.05 * drift(0)


def test_the_penalty_is_a_mean_over_up_to_sixteen_tasks():
    """The same task at the same weights gives the same term each time."""
    model, sizes = nn.Linear(3, 1).double(), []
    data = TensorDataset(torch.randn(8, 3).double(), torch.zeros(8, 1).double())
    ewc = EWCPlusPlus(model, fisher="kronecker")
    for _ in range(20):
        with ewc.task(optimizer := SGD(model.parameters(), lr=0), data, F.mse_loss):
            model(data.tensors[0]).sum().backward()
            optimizer.step()
        sizes.append(ewc.importance["weight"].sum().item())
    expected = [sizes[0] * max(1, tasks / 16) for tasks in range(1, 21)]
    assert sizes == pytest.approx(expected)


def test_the_penalty_does_not_depend_on_the_scale_of_the_logits():
    def importance(scale):
        torch.manual_seed(0)
        model = network()
        model.register_forward_hook(lambda _, __, logits: scale * logits)
        task(ewc := EWCPlusPlus(model, fisher="kronecker"), partial(SGD, lr=0))
        return ewc.importance

    assert gap(importance(100), importance(1000)) < 1e-6


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_layer_whose_adapter_is_no_longer_plain_is_refused():
    task(rwalk := RWalk(with_lora(network()), fisher="kronecker"))
    rwalk.model.add_adapter("other", LoraConfig(target_modules=["6"], use_dora=True))
    with pytest.raises(ValueError, match="'6', which is now of a kind"):
        task(rwalk)


def test_a_batch_norm_that_no_task_has_used_stays_free():
    model = network()
    model[0].spare = nn.BatchNorm1d(3)
    task(rwalk := RWalk(model, fisher="kronecker"))
    with rwalk.task(optimizer := ADAM(model.parameters()), IMAGES):
        model[0].spare(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
    assert model[0].spare.running_mean.any()


def test_batch_norm_keeps_the_statistics_of_the_first_task():
    means = []
    note = on(
        after_training_exp=lambda s: means.append(s.model[1].running_mean.clone())
    )
    s = train([Plugin(), note], model=noisy)
    assert means[0].any() and means[0].equal(means[2]) and s.model[1].training
    train([Plugin(0), note], model=noisy)
    assert not means[3].equal(means[5])


@pytest.mark.parametrize("model", [noisy, Recurrent])
def test_the_passes_leave_no_trace(model):
    assert gap(train([Plugin(0)], model=model), train([], model=model)) == 0


@pytest.mark.parametrize("how", ["state", "pickle"])
@pytest.mark.parametrize("kind", [RWalkPlugin, EWCPlusPlusPlugin])
def test_a_resumed_run_equals_an_uninterrupted_one(kind, how, rank):
    def resume(s, k):
        if how == "pickle":
            s.plugins[0] = pickle.loads(pickle.dumps(s.plugins[0]))
        else:
            state, s.plugins[0] = s.plugins[0].state_dict(), kind(1, fisher="kronecker")
            s.plugins[0].load_state_dict(through_file(state))

    def model():
        return mlp(nn.BatchNorm1d(7), head=growing()[-1])

    runs = (
        train([kind(1, fisher="kronecker")], None, b, model=model)
        for b in (resume, None)
    )
    assert gap(*runs) == 0


def test_a_state_of_the_other_fisher_is_refused():
    for saved, loading in (Plugin(), RWalkPlugin()), (RWalkPlugin(), Plugin()):
        with pytest.raises(ValueError, match="the fisher= that the state was saved"):
            loading.load_state_dict(saved.state_dict())


def test_weights_changed_after_the_end_do_not_count_the_task_twice():
    shrink = on(after_training_exp=lambda s: s.model[0].bias.data.mul_(0.999))
    changed, plain = Plugin(), Plugin()
    s = train([changed, shrink])
    train([plain])
    assert changed.penalty(s.model) == 0 < gap(changed.fisher, plain.fisher) < 0.02


@pytest.mark.parametrize("replay", [list, lambda: [GaussianReplayPlugin()]])
def test_an_automatic_lambda_trains_as_the_same_one_set_by_hand(replay):
    automatic, fixed = Plugin("auto"), Plugin()
    ours = train([automatic, *replay()])

    def set_lambda(s, k):
        fixed.ewc_lambda = automatic.lambdas[k]

    assert gap(ours, train([fixed, *replay()], before=set_lambda)) == 0
    assert min(automatic.lambdas[1:]) > 0


def test_mixed_precision_and_a_loss_scale_change_little():
    def run(scale, is_mixed):
        torch.manual_seed(0)
        rwalk, scaler = RWalk(mlp(), 3, fisher="kronecker"), torch.GradScaler(
            "cpu", scale
        )
        for experience in benchmark().train_stream:
            x, y, _ = map(
                torch.stack, zip(*(map(torch.as_tensor, s) for s in experience.dataset))
            )
            optimizer = SGD(rwalk.model.parameters(), fused=True)
            mixed = torch.autocast("cpu", enabled=is_mixed, cache_enabled=False)
            with mixed, rwalk.task(optimizer, experience.dataset):
                for _ in range(8):
                    optimizer.zero_grad()
                    scaler.scale(F.cross_entropy(rwalk.model(x), y)).backward()
                    scaler.step(optimizer), scaler.update()
        assert {part.dtype for part in rwalk.importance.values()} == {torch.float32}
        return rwalk

    assert gap(run(1, False), run(1024, False)) < 1e-5
    assert 0 < gap(run(1, False), run(1024, True)) < 0.02


@pytest.mark.parametrize("frozen", [None, "bias"])
def test_sgd_reaches_the_penalised_minimum_however_stiff_it_is(frozen, rank):
    model = nn.Linear(6, 5).double()
    model.bias.requires_grad_(frozen is None)
    ewc = EWCPlusPlus(model, 1, fisher="kronecker")
    for shift in 30, -20:
        x = torch.randn(40, 6).double() * torch.arange(1, 7) + shift
        ewc.protect(TensorDataset(x, model(x).detach()), F.mse_loss, strength=0.3)
    trained = [p for p in model.parameters() if p.requires_grad]
    goal = [p.detach() + 1 for p in trained]

    def loss():
        return sum((p - part).square().sum() for p, part in zip(trained, goal))

    states, data = ewc.state_dict()["penalties"], TensorDataset(x, torch.arange(40) % 5)
    with ewc.task(optimizer := SGD(trained, lr=0.3, momentum=0.9), data):
        for _ in range(400):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    total = loss() + sum(dense.value(part, model) for part in states)
    assert max(part.abs().max() for part in torch.autograd.grad(total, trained)) < 1e-3


@pytest.mark.filterwarnings("error:training diverged", "ignore:fan_in_fan_out")
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora])
def test_sgd_keeps_the_first_task_at_a_huge_lambda(wrap):
    rwalk = RWalk(wrap(network()), 1e5, fisher="kronecker")
    task(rwalk, steps=30)
    x, y = IMAGES.tensors
    before = rwalk.model(x).log_softmax(1)
    task(rwalk, SGD, TensorDataset(x + 3, 2 - y), steps=30)
    assert (rwalk.model(x).log_softmax(1) - before).abs().max() < 0.05


def test_the_state_stops_growing_and_is_smaller_than_the_diagonal_one():
    def sizes(fisher):
        wide = nn.Sequential(nn.Linear(1100, 512), nn.ReLU(), nn.Linear(512, 3))
        rwalk = RWalk(wide, fisher=fisher)
        for _ in range(3):
            task(
                rwalk,
                data=TensorDataset(torch.randn(200, 1100), torch.arange(200) % 3),
                steps=1,
            )
            leaves = tree_leaves(rwalk.state_dict())
            yield sum(part.nbytes for part in leaves if isinstance(part, torch.Tensor))

    assert len(ours := set(sizes("kronecker"))) == 1
    assert ours.pop() < next(sizes("online"))


def test_it_keeps_permuted_tasks_that_the_diagonal_loses():
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    orders = [torch.randperm(64) for _ in range(5)]

    def accuracy(strength, fisher):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 40), nn.ReLU(), nn.Linear(40, 10))
        rwalk = RWalk(model, strength, fisher=fisher)
        for order in orders:
            task(
                rwalk, data=TensorDataset(x[::2, order].float() / 16, y[::2]), steps=80
            )
        tests = (
            model(x[1::2, order].float() / 16).argmax(1) == y[1::2] for order in orders
        )
        return torch.cat([*tests]).float().mean()

    best = max(accuracy(strength, "online") for strength in (0.01, 0.1, 1))
    assert accuracy(0.1, "kronecker") > max(0.8, best + 0.2)
