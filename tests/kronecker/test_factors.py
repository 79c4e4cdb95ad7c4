"""The factors, against a dense Fisher that is built one output at a time."""

import weakref

import pytest
import torch
from dense import blocks_of, dense_factor, product
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset
from transformers.pytorch_utils import Conv1D

from rwalk_avalanche import EWCPlusPlus
from rwalk_avalanche._base.data_samples import DataSamples
from rwalk_avalanche.curvature import kronecker
from rwalk_avalanche.curvature.factors import Factor, OuterSum, summed
from rwalk_avalanche.curvature.layers import Layer
from rwalk_avalanche.regularisers.penalties.blocks import merged


def estimate(model, *tensors, loss=None, count=10**6):
    data = tensors[0] if isinstance(tensors[0], DataLoader) else TensorDataset(*tensors)
    samples = DataSamples(model, data, loss, count, 0)
    return kronecker.kronecker_fisher(samples, seed=0)


def error(ours, expected):
    return float((ours - expected).norm() / expected.norm())


def jacobian(outputs, *parameters):
    """For each output, its gradient as a matrix: any bias, and then the weight."""
    rows = []
    for output in outputs.flatten():
        gradients = torch.autograd.grad(output, parameters, retain_graph=True)
        rows.append(torch.cat([g.reshape(len(g), -1) for g in gradients[::-1]], 1))
    return torch.stack(rows)


def assert_partial_traces(found, jacobians, limit):
    """The dense Fisher is the mean over outputs of the squared Jacobian."""
    fisher = torch.einsum("nia,njb->iajb", jacobians, jacobians) / len(jacobians)
    outputs, inputs = torch.einsum("iaja->ij", fisher), torch.einsum("iaib->ab", fisher)
    assert error(found.outputs.dense(), outputs) < limit
    assert error(found.inputs.dense(), inputs / inputs.trace()) < limit


class Mixed(nn.Module):
    """A recurrent layer, attention, a grouped convolution, and a tied weight."""

    LAYERS = {
        "words": ["words.weight"],
        "lstm.weight_ih_l0": ["lstm.weight_ih_l0", "lstm.bias_ih_l0"],
        "lstm.weight_hh_l0": ["lstm.weight_hh_l0", "lstm.bias_hh_l0"],
        "attention.in_proj_weight": [
            "attention.in_proj_weight",
            "attention.in_proj_bias",
        ],
        "attention.out_proj": ["attention.out_proj.weight", "attention.out_proj.bias"],
        "grouped": ["grouped.weight", "grouped.bias"],
    }

    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(6, 4), nn.LayerNorm(4)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)
        self.grouped = nn.Conv1d(4, 4, 1, groups=2)
        self.tied = nn.Linear(4, 6, bias=False)
        self.tied.weight = self.words.weight

    def forward(self, tokens):
        x = self.norm(self.lstm(self.words(tokens))[0])
        x = self.grouped(self.attention(x, x, x)[0].mT).mT
        return self.tied(x).mean(1)


def test_one_output_gives_the_partial_traces_exactly():
    """Its probe is a sign, and each of so few samples is a draw of its own."""
    model, tokens = Mixed().double(), torch.randint(6, (20, 3))
    model.register_forward_hook(lambda _, __, logits: logits[:, :1])
    found = estimate(model, tokens, torch.randn(20, 1).double(), loss=F.mse_loss)
    assert found.layers.keys() == Mixed.LAYERS.keys()
    for layer, names in Mixed.LAYERS.items():
        jacobians = jacobian(model(tokens), *map(model.get_parameter, names))
        assert_partial_traces(found.layers[layer], jacobians, 1e-9)
    assert found.diagonal.keys() == {"norm.weight", "norm.bias"}
    expected = jacobian(model(tokens), model.norm.weight).square().mean(0).flatten()
    assert error(found.diagonal["norm.weight"], expected) < 1e-9


def test_batches_of_a_classifier_give_the_partial_traces_on_average(monkeypatch):
    monkeypatch.setattr(kronecker, "_DRAWS", 600)
    model, tokens = Mixed().double(), torch.randint(6, (6, 3))
    data = TensorDataset(tokens.repeat(400, 1), torch.arange(2400) % 6)
    found, logits = estimate(model, DataLoader(data, 2)), model(tokens)
    centred = logits - logits.mean(1, keepdim=True)
    for layer, names in Mixed.LAYERS.items():
        jacobians = jacobian(centred, *map(model.get_parameter, names))
        assert_partial_traces(found.layers[layer], jacobians, 0.15)
    assert found.logit_variance == pytest.approx(centred.square().mean().item())


class Twice(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.shared = nn.Linear(3, 3), nn.Linear(3, 3)
        self.out, self.run = nn.Linear(3, 1), run

    def forward(self, x):
        once = self.run(self.shared, self.first(x))
        return self.out(self.run(self.shared, once.tanh()))


@pytest.mark.parametrize(
    "run",
    [
        lambda layer, x: F.linear(x, layer.weight, layer.bias),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_every_use_of_a_weight_counts(run):
    model, x = Twice(run), torch.randn(20, 3)
    found = estimate(model, x, x[:, :1], loss=F.mse_loss).layers["shared"]
    assert all(parameter.grad is None for parameter in model.parameters())
    model.run = lambda layer, x: layer(x)
    assert_partial_traces(found, jacobian(model(x), *model.shared.parameters()), 1e-5)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_has_the_factors_of_the_merged_weight():
    model = nn.Sequential(Conv1D(4, 3), nn.Tanh(), nn.Linear(4, 1))
    config = LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model, x = get_peft_model(model, config), torch.randn(20, 3)
    trained = [p.requires_grad for p in model.parameters()]
    (found,) = estimate(model, x, x[:, :1], loss=F.mse_loss).layers.values()
    assert [p.requires_grad for p in model.parameters()] == trained
    plain = model.merge_and_unload().requires_grad_()
    expected = estimate(plain, x, x[:, :1], loss=F.mse_loss).layers["0"]
    assert error(found.outputs.dense(), expected.outputs.dense()) < 1e-5
    assert error(found.inputs.dense(), expected.inputs.dense()) < 1e-5


def test_the_head_is_the_last_layer_if_its_rows_are_the_outputs():
    def heads(model, x):
        layers = estimate(model, x, torch.arange(len(x)) % 6).layers
        return [name for name, layer in layers.items() if layer.is_head]

    plain = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 6))
    assert heads(plain, torch.randn(12, 3)) == ["2"]
    assert heads(Mixed(), torch.randint(6, (12, 3))) == []


def test_padding_is_not_held():
    def loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    x, y = torch.randn(8, 4, 3), torch.randint(5, (8, 4))
    x[:, :2, 0], y[:, 2:] = 0, -100  # only padding has the first input
    inputs = estimate(nn.Linear(3, 5), x, y, loss=loss).layers[""].inputs
    assert inputs.diagonal().ne(0).tolist() == [True, False, True, True]


def held_classes(outputs):
    return outputs.diagonal().nonzero().flatten().tolist()


def test_a_task_holds_only_its_own_classes():
    found = estimate(nn.Linear(3, 5), torch.randn(8, 3), torch.tensor([1, 3] * 4))
    assert held_classes(found.layers[""].outputs) == [1, 3]


def test_a_task_holds_the_classes_that_its_sample_misses():
    x, y = torch.randn(600, 3), torch.arange(600) % 30
    found = estimate(nn.Linear(3, 40), x, y, count=20)
    assert held_classes(found.layers[""].outputs) == list(range(30))


def test_protect_holds_every_class():
    ewc = EWCPlusPlus(nn.Linear(3, 5), fisher="kronecker")
    ewc.protect(TensorDataset(torch.randn(8, 3), torch.tensor([1, 3] * 4)))
    assert dense_factor(*blocks_of(ewc, 1)[""]["outputs"]).diagonal().all()


@pytest.mark.parametrize("fisher", ["online", "kronecker"])
def test_the_pass_holds_one_batch_of_samples_at_a_time(fisher):
    alive, counts = weakref.WeakSet(), []

    class Decoding(Dataset):
        def __len__(self):
            return 300

        def __getitem__(self, index):
            alive.add(sample := torch.randn(3))
            counts.append(len(alive))
            return sample, index % 2

    EWCPlusPlus(nn.Linear(3, 2), fisher=fisher).protect(DataLoader(Decoding(), 10))
    assert len(counts) >= 300 and max(counts) <= 20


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
def test_a_sketch_is_exact_at_low_rank_and_never_too_large(rank):
    rows = torch.randn(50, rank) @ torch.randn(rank, 40)
    total = OuterSum(40, 3, torch.ones(1), torch.randn)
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
            first = merged([first, term], Layer([torch.zeros(3, 4)], False))
        ours = torch.kron(first[0].dense(), first[1].dense()).view(3, 4, 3, 4)
        for trace in "iaja->ij", "iaib->ab":
            assert error(torch.einsum(trace, ours), torch.einsum(trace, total)) < 1e-9


def test_protection_is_its_strength_times_the_divergence_of_the_outputs():
    """For one layer and one output, the product is exact but for its damping."""
    model, x = nn.Linear(4, 1), torch.randn(50, 4)
    before, ewc = model(x).detach(), EWCPlusPlus(model, fisher="kronecker")
    ewc.protect(TensorDataset(x, before), F.mse_loss, strength=7)
    weight = model.weight.detach().clone()
    nn.init.normal_(model.weight)
    divergence = (model(x) - before).square().mean().item() / 2
    mean_square = F.pad(x, (1, 0), value=1).square().mean().item()
    damping = 0.02 * mean_square * (model.weight - weight).square().sum().item() / 2
    assert ewc.penalty(model) == pytest.approx(7 * (divergence + damping), rel=1e-4)
    (block,) = blocks_of(ewc, 1).values()
    assert dense_factor(*block["inputs"]).trace() == pytest.approx(1)
    assert product(block).shape == (5, 5)
