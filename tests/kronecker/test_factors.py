"""The factors, against curvlinops and against sums written out by hand."""

from copy import deepcopy

import pytest
import torch
from curvlinops import KFACLinearOperator
from dense import blocks_of, dense_factor, product
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from transformers.pytorch_utils import Conv1D

from rwalk_avalanche import EWCPlusPlus
from rwalk_avalanche.core.data_samples import DataSamples
from rwalk_avalanche.core.kronecker import factors
from rwalk_avalanche.core.kronecker.blocks import merged
from rwalk_avalanche.core.kronecker.estimate import kronecker_fisher
from rwalk_avalanche.core.kronecker.factors import Factor, OuterSum, summed


def estimate(model, *tensors, loss=None):
    data = tensors[0] if isinstance(tensors[0], DataLoader) else TensorDataset(*tensors)
    return kronecker_fisher(DataSamples(model, data, loss, 10**6, 0), seed=0)


def error(ours, expected):
    return float((ours - expected).norm() / expected.norm())


def reference(model, x, y, loss):
    """curvlinops' matrix for each layer, with the bias moved to the first column."""
    for name, layer in model.named_children():
        if parameters := list(layer.parameters()):
            operator = KFACLinearOperator(
                model,
                loss,
                parameters,
                [(x, y)],
                fisher_type="type-2",
                separate_weight_and_bias=False,
                check_deterministic=False,
            )
            whole = operator @ torch.eye(operator.shape[0], dtype=x.dtype)
            places = torch.arange(len(whole)).split([p.numel() for p in parameters])
            columns = [own.view(len(layer.weight), -1) for own in reversed(places)]
            order = torch.cat(columns, 1).flatten()
            yield name, whole[order][:, order]


NETWORKS = {
    "linear": (lambda: [nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3, bias=False)], [4]),
    "positions": (
        lambda: [nn.Linear(4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 3)],
        [3, 4],
    ),
    "convolutions": (
        lambda: [
            nn.Conv2d(2, 3, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(3, 2, (2, 1), dilation=2, bias=False),
            nn.Flatten(),
            nn.Linear(6, 3),
        ],
        [2, 6, 5],
    ),
}


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("outputs", ["one", "classes"])
def test_factors_are_those_of_curvlinops(kind, outputs):
    """One output has no random error, since its probe is a sign."""
    layers, shape = NETWORKS[kind]
    model, x = nn.Sequential(*layers()).double(), torch.randn(30, *shape).double()
    if outputs == "one":
        model.append(nn.Linear(3, 1).double())
        y, loss, repeats, limit = torch.randn(30, 1).double(), nn.MSELoss(), 1, 1e-9
        expected = {n: own / 2 for n, own in reference(model, x, y, loss)}
    else:
        y, loss, repeats, limit = torch.arange(30) % 3, nn.CrossEntropyLoss(), 100, 0.05
        level = deepcopy(model)  # it predicts uniformly, with the same derivatives
        level.register_forward_hook(lambda _, __, out: out - out.detach())
        expected = dict(reference(level, x, y, loss))
    found = estimate(model, *(torch.cat([own] * repeats) for own in (x, y)), loss=loss)
    assert found.layers.keys() == expected.keys() and not found.diagonal
    for name, own in found.layers.items():
        ours = torch.kron(own.outputs.dense(), own.inputs.dense())
        assert error(ours, expected[name]) < limit


@pytest.mark.parametrize(
    "layer, shape",
    [
        (nn.Conv1d(2, 3, 4, padding="same", padding_mode="circular"), [2, 7]),
        (nn.Conv2d(2, 3, 2, padding=(1, 2), padding_mode="reflect"), [2, 4, 4]),
        (nn.Conv3d(2, 3, 2, stride=(1, 2, 1), dilation=(2, 1, 1)), [2, 4, 4, 3]),
        (Conv1D(3, 4), [5, 4]),
    ],
)
def test_a_gives_the_mean_square_of_any_change_of_the_outputs(layer, shape):
    x = torch.randn(9, *shape)
    (found,) = estimate(layer, x, layer(x).detach(), loss=F.mse_loss).layers.values()
    w = found.layer.matrix().detach()
    ours = (w @ found.inputs.dense() @ w.T).trace() / len(w)
    assert ours.item() == pytest.approx(layer(x).square().mean().item(), rel=1e-4)


def test_a_large_image_gives_a_sample_of_its_patches():
    layer, x = nn.Conv2d(1, 2, 3), torch.rand(40, 1, 24, 24).cumsum(3)
    (found,) = estimate(layer, x, layer(x).detach(), loss=F.mse_loss).layers.values()
    rows = F.pad(F.unfold(x, 3).mT.flatten(0, 1), (1, 0), value=1)
    assert 0 < error(found.inputs.dense(), rows.T @ rows / len(rows)) < 0.03


class Twice(nn.Module):
    def __init__(self, run=lambda layer, x: layer(x)):
        super().__init__()
        self.first, self.shared = nn.Linear(3, 3), nn.Linear(3, 3)
        self.out, self.run = nn.Linear(3, 1), run

    def forward(self, x):
        once = self.run(self.shared, self.first(x))
        return self.out(self.run(self.shared, once.relu_()))


@pytest.mark.parametrize(
    "run",
    [
        lambda layer, x: layer(input=x),
        lambda layer, x: layer(x[:, None]).relu_()[:, 0].clone(),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: checkpoint(layer, x, use_reentrant=True).clone(),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_every_call_of_a_layer_counts_once(run):
    model, x = Twice(run), torch.randn(20, 3)
    nn.init.uniform_(model.shared.bias, 2, 3)
    nn.init.uniform_(model.shared.weight, 0, 0.3)  # so that no ReLU is shut
    found = estimate(model, x, x[:, :1], loss=F.mse_loss).layers["shared"]
    first = model.first(x)
    rows = F.pad(torch.cat([first, model.shared(first)]), (1, 0), value=1)
    deltas = torch.cat([model.out.weight, model.out.weight @ model.shared.weight])
    assert error(found.inputs.dense(), (rows.T @ rows / 40).detach()) < 1e-5
    assert error(found.outputs.dense(), (deltas.T @ deltas).detach()) < 1e-5
    assert all(parameter.grad is None for parameter in model.parameters())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(6, 4), nn.LayerNorm(4)
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)
        self.grouped = nn.Conv1d(4, 4, 1, groups=2)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.plain, self.tied = nn.Linear(4, 4), nn.Linear(4, 6, bias=False)
        self.tied.weight = self.words.weight

    def forward(self, tokens):
        x = self.norm(self.words(tokens))
        x = self.grouped(self.attention(x, x, x)[0].mT).mT
        return self.tied(self.plain(self.normed(x))).mean(1)


def test_all_else_gets_the_diagonal_of_the_same_fisher():
    model, tokens = Mixed(), torch.randint(6, (6, 3))
    data = TensorDataset(tokens.repeat(100, 1), torch.arange(600) % 6)
    found = estimate(model, DataLoader(data, 2))
    others = {n: p for n, p in model.named_parameters() if not n.startswith("plain")}
    assert list(found.layers) == ["plain"] and found.diagonal.keys() == others.keys()
    assert not found.layers["plain"].is_head
    logits = model(tokens)
    expected = dict.fromkeys(others, 0)
    for logit in (logits - logits.mean(1, keepdim=True)).flatten():
        gradients = torch.autograd.grad(logit, [*others.values()], retain_graph=True)
        for name, gradient in zip(others, gradients):
            expected[name] += gradient.square() / logits.numel()
    assert max(error(found.diagonal[n], expected[n]) for n in others) < 0.25


def test_padding_and_classes_that_the_task_lacks_are_not_held():
    model = nn.Linear(3, 5)
    x, y = torch.randn(8, 4, 3), torch.randint(5, (8, 4))
    y[:, 2:] = -100

    def loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    rows = F.pad(x[:, :2].flatten(0, 1), (1, 0), value=1)
    padded = estimate(model, x, y, loss=loss).layers[""]
    assert error(padded.inputs.dense(), rows.T @ rows / 16) < 1e-5
    assert padded.positions == 1
    outputs = estimate(model, x[:, 0], torch.tensor([1, 3] * 4)).layers[""].outputs
    assert outputs.diagonal().nonzero().flatten().tolist() == [1, 3]


@pytest.mark.parametrize("seed", range(5))
def test_a_low_rank_sum_keeps_its_diagonal_and_leading_directions(seed):
    torch.manual_seed(seed)
    root, other = torch.randn(2, 12, 6).double()
    parts = [Factor(root @ root.T), Factor(other, torch.rand(12).double())]
    whole, low = summed(parts, None).dense(), summed(parts, 4)
    values, vectors = torch.linalg.eigh(root @ root.T + other @ other.T)
    best = vectors[:, -4:] * values[-4:] @ vectors[:, -4:].T
    assert error(low.matrix @ low.matrix.T, best) < 1e-9
    assert error(low.diagonal(), whole.diagonal()) < 1e-9
    assert error(low.after(root.T), root.T @ low.dense()) < 1e-9
    assert error(low.before(root), low.dense() @ root) < 1e-9


@pytest.mark.parametrize("rank", [5, 40])
def test_a_sketch_is_exact_at_low_rank_and_never_too_large(rank, monkeypatch):
    monkeypatch.setattr(factors, "_WIDEST_EXACT", 16)
    monkeypatch.setattr(factors, "_SKETCH_COLUMNS", 8)
    rows, total = torch.randn(50, rank) @ torch.randn(rank, 40), OuterSum(
        40, torch.ones(1), torch.randn
    )
    for part in rows.split(16):
        total.add(part)
    found, exact = total.factor(), rows.T @ rows
    assert error(found.diagonal(), exact.diagonal()) < 1e-4
    assert torch.linalg.eigvalsh(exact - found.matrix @ found.matrix.T)[0] > -0.01
    assert (error(found.dense(), exact) < 1e-4) == (rank == 5)


@pytest.mark.parametrize("seed", range(5))
def test_merged_tasks_have_the_partial_traces_of_their_sum_in_any_order(seed):
    torch.manual_seed(seed)
    roots = [(torch.randn(3, 3).double(), torch.randn(4, 4).double()) for _ in range(3)]
    terms = [(Factor(g @ g.T), Factor(a @ a.T)) for g, a in roots]
    total = sum(torch.kron(g.matrix, a.matrix) for g, a in terms).view(3, 4, 3, 4)
    for first, *others in terms, terms[::-1]:
        for term in others:
            first = merged([first, term], (3, 4))
        ours = torch.kron(first[0].dense(), first[1].dense()).view(3, 4, 3, 4)
        for trace in "iaja->ij", "iaib->ab":
            assert error(torch.einsum(trace, ours), torch.einsum(trace, total)) < 1e-9


def test_protection_is_its_strength_times_the_divergence_of_the_outputs():
    """For one layer and one output, the product is exact."""
    model, x = nn.Linear(4, 1), torch.randn(50, 4)
    before, ewc = model(x).detach(), EWCPlusPlus(model, fisher="kronecker")
    ewc.protect(TensorDataset(x, before), F.mse_loss, strength=7)
    nn.init.normal_(model.weight)
    divergence = (model(x) - before).square().mean().item() / 2
    assert ewc.penalty(model) == pytest.approx(7 * divergence, rel=1e-4)
    (block,) = blocks_of(ewc, 1).values()
    assert dense_factor(*block["inputs"]).trace() == pytest.approx(1)
    assert product(block).shape == (5, 5)
