"""The per-sample Fisher of models that compute a loss themselves, and refusals."""

import pytest
import torch
import transformers
from helpers import SGD, blobs, gap, mlp
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, TensorDataset

from rwalk_avalanche import EWCPlusPlus, RWalk
from rwalk_avalanche._base import ranks

SIZES = dict(vocab_size=7, hidden_size=8, intermediate_size=8, num_hidden_layers=1)


def transformer(kind, **options):
    cls = getattr(transformers, kind)
    return cls(cls.config_class(num_attention_heads=2, **SIZES, **options)).eval()


def fisher_of(model, data, loss_function=None, kind="empirical"):
    ewc, optimizer = EWCPlusPlus(model, fisher=kind), SGD(model.parameters(), lr=0)
    with ewc.task(optimizer, data, loss_function):
        (0 * sum(p.sum() for p in model.parameters())).backward()
        optimizer.step()
    return ewc.fisher


def by_hand(model, terms, samples):
    named = dict(model.named_parameters())
    totals = {name: torch.zeros_like(p) for name, p in named.items()}
    for term in terms:
        gradients = torch.autograd.grad(
            term, [*named.values()], retain_graph=True, materialize_grads=True
        )
        for name, gradient in zip(named, gradients):
            totals[name] += gradient.square() / samples
    return totals


def assert_close(found, expected):
    assert max(values.max() for values in expected.values()) > 1e-3
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-7)


TEXTS = [[1, 2, 3, 4, 5, 6, 0], [3, 1, 2]]  # the first is as long as the vocabulary


def test_a_language_model_has_its_shifted_loss():
    model = transformer("LlamaForCausalLM")
    data = [{"input_ids": text, "labels": text, "text": "raw"} for text in TEXTS]
    losses = [
        F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:])
        for ids in map(torch.tensor, TEXTS)
    ]
    expected = by_hand(model, losses, 2)
    assert_close(fisher_of(model, data), expected)


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "BertForTokenClassification"])
def test_the_exact_fisher_has_a_softmax_at_each_position_that_counts(kind):
    model, ids = transformer(kind, num_labels=7), torch.tensor(TEXTS[0])
    labels = torch.tensor([-100, -100, 2, 3, -100, 0, 1])
    logits = model(ids[None]).logits[0]
    counted = logits[:-1][labels[1:] >= 0] if "Causal" in kind else logits[labels >= 0]
    log_p = counted.log_softmax(1).flatten()
    expected = by_hand(model, log_p.detach().exp().sqrt() * log_p, 1)
    data = [{"input_ids": ids, "labels": labels}]
    assert_close(fisher_of(model, data, kind="exact"), expected)


def test_a_translation_model_gets_its_labels_beside_the_users_loss():
    config = transformers.T5Config(
        vocab_size=7, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    source, target = map(torch.tensor, TEXTS)
    found = fisher_of(
        model,
        [{"input_ids": source, "label_ids": target}],
        lambda logits, labels: F.cross_entropy(logits.mT, labels),
    )
    loss = model(source[None], labels=target[None]).loss
    assert_close(found, by_hand(model, [loss], 1))


@pytest.mark.parametrize("form", ["loss", "tuple", "no labels"])
def test_a_plain_model_with_keywords(form):
    class Own(nn.Linear):
        def forward(self, x, labels):
            loss = F.multi_margin_loss(logits := super().forward(x), labels)
            return loss if form == "loss" else (loss, logits)

    model = nn.Linear(5, 6) if form == "no labels" else Own(5, 6)
    key, (x, y) = "input" if form == "no labels" else "x", blobs(range(6), 1)
    loss = F.cross_entropy if form == "no labels" else F.multi_margin_loss
    losses = loss(F.linear(x, model.weight, model.bias), y, reduction="none")
    data = [{key: a, "labels": b} for a, b in zip(x, y)]
    assert_close(fisher_of(model, data), by_hand(model, losses, 6))


def test_the_criterions_ignore_index_counts():
    model, (x, y) = mlp(), blobs(range(3), 3)
    expected = by_hand(model, F.cross_entropy(model(x), y, reduction="none")[y != 1], 9)
    found = fisher_of(model, TensorDataset(x, y), nn.CrossEntropyLoss(ignore_index=1))
    assert_close(found, expected)


def in_batch_negatives(output, _):
    scores = output @ output.T
    return F.cross_entropy(scores, torch.arange(len(scores))) + output.square().mean()


class Detector(nn.Linear):
    def forward(self, x):
        return [{"boxes": row} for row in super().forward(x)]


class Tagger(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, None].expand(-1, 6, -1))


DATA = TensorDataset(*blobs(range(3), 2))
TAGS = TensorDataset(DATA.tensors[0], torch.zeros(6, 6, dtype=torch.long))
WHOLE_BATCHES = BatchSampler(SequentialSampler(DATA), 2, False)


@pytest.mark.parametrize(
    "model, arguments, cause",
    [
        (mlp, (DATA, in_batch_negatives), "couples the samples of a batch"),
        (mlp, (DATA, lambda output, y: output.detach().sum()), "would be zero"),
        (lambda: mlp(nn.BatchNorm1d(7, track_running_stats=False)), (DATA,), "'1'"),
        (lambda: Detector(5, 4), (DATA,), "as a detector does"),
        (lambda: Tagger(5, 6), (TAGS,), "on axis 1 or on the last"),
        (lambda: Tagger(5, 3), (TAGS,), "lack the classes on axis 1"),
        (mlp, (DataLoader(DATA, None, sampler=WHOLE_BATCHES),), "batch_size=None"),
    ],
)
def test_what_has_no_per_sample_fisher_is_refused(model, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        RWalk(model()).protect(*arguments)


def test_a_random_loss_is_not_taken_for_a_coupled_one():
    found = fisher_of(mlp(), DATA, lambda out, y: (out * torch.randn_like(out)).mean())
    assert all(values.any() for values in found.values())


def test_a_loaders_generator_is_left_as_it_was():
    generator = torch.Generator().manual_seed(0)
    before = generator.get_state()
    RWalk(mlp()).protect(DataLoader(DATA, 2, shuffle=True, generator=generator))
    assert torch.equal(generator.get_state(), before)


def test_a_weight_that_is_also_used_through_a_list():
    class Aliased(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.out = nn.Linear(5, 5), nn.Linear(5, 3)
            self.again = [self.layer.weight]

        def forward(self, x):
            return self.out(F.linear(self.layer(x).tanh(), self.again[0]))

    model, (x, y) = Aliased(), DATA.tensors
    losses = F.cross_entropy(model(x), y, reduction="none")
    assert gap(by_hand(model, losses, 6), fisher_of(model, DATA)) < 1e-6


def test_sums_over_ranks_go_to_a_device_that_the_backend_takes(monkeypatch):
    class OnTheCpu(torch.Tensor):
        def to(self, device):
            moves.append(device)
            return self.clone()

    moves, total = [], torch.ones(2).as_subclass(OnTheCpu)
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    monkeypatch.setattr(ranks.distributed, "get_backend_config", lambda: "cuda:nccl")
    monkeypatch.setattr(ranks.distributed, "all_reduce", lambda tensor: tensor.mul_(2))
    ranks.sum_in_place([total])
    assert moves == ["cuda"] and total.tolist() == [2, 2]
