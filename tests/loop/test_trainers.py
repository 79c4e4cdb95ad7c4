"""The manual's examples, in the real trainers of Lightning and transformers."""

import torch
import transformers
from helpers import benchmark, gap, mlp, weights
from manual import blocks
from sample_files import ROOT
from torch.nn import functional as F
from torch.utils.data import DataLoader

from rwalk_avalanche import RWalk

EXAMPLES = blocks(ROOT / "docs/own-loop.md")


def run_example(library, **names):
    (code,) = (example for example in EXAMPLES if library in example)
    exec(code, names)
    return names["rwalk"]


def by_hand(model, tasks, loss, strength, clip=None):
    rwalk = RWalk(model, strength)
    for batches in tasks:
        with rwalk.task(optimizer := torch.optim.Adam(model.parameters())):
            for batch in batches:
                optimizer.zero_grad()
                loss(model, batch).backward()
                if clip:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
    return rwalk


def twins(make):
    for _ in range(3):
        torch.manual_seed(0)
        yield make()


def assert_same_and_regularised(ours, expected, unregularised):
    trained, wanted = ([*weights(r).values()] for r in (ours, expected))
    torch.testing.assert_close(trained, wanted, atol=1e-6, rtol=0)
    assert gap(expected, unregularised) > 1e-4 and ours.penalty() > 0


def test_the_manuals_lightning_example_is_regularised(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaders = [DataLoader(e.dataset, 2) for e in benchmark().train_stream]

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    network, *others = twins(mlp)
    ours = run_example("lightning", network=network, loaders=loaders)
    expected = (by_hand(m, loaders, loss, s) for m, s in zip(others, (10, 0)))
    assert_same_and_regularised(ours, *expected)


def test_the_manuals_trainer_example_is_regularised(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    sizes = dict(hidden_size=8, intermediate_size=8, vocab_size=20, num_hidden_layers=1)
    no_dropout = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    config = transformers.BertConfig(num_attention_heads=2, **sizes, **no_dropout)
    model, *others = twins(lambda: transformers.BertForSequenceClassification(config))
    # One sentence a task, so that the Trainer's shuffling changes nothing.
    datasets = [
        [{"input_ids": torch.arange(4) + 5 * k, "labels": k}] * 40 for k in (0, 1)
    ]
    ours = run_example("transformers", model=model, datasets=datasets)
    loaders = [DataLoader(data, 8) for data in datasets]
    expected = (
        by_hand(m, loaders, lambda model, batch: model(**batch).loss, s, clip=1)
        for m, s in zip(others, (10, 0))
    )
    assert_same_and_regularised(ours, *expected)
