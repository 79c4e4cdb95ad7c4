"""The CLINC150 script, on a tiny random encoder and made-up sentences."""

import json
import random
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from transformers import BertConfig, BertModel, BertTokenizer

INTENTS = [f"intent{number}" for number in range(4)]
FILLERS = ["please", "now", "my", "the"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.tables import clinc150

    return clinc150


@pytest.fixture
def args(tmp_path):
    """Two domains of two intents. Each sentence has its intent's name in it."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *INTENTS, *FILLERS]
    BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2)
    config = BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    BertModel(config).save_pretrained(tmp_path)
    chance = random.Random(0)

    def sentences(count):
        return [
            [" ".join(3 * [intent] + chance.sample(FILLERS, 1 + n % 2)), intent]
            for intent in INTENTS
            for n in range(count)
        ]

    splits = {"train": sentences(100), "val": sentences(5), "test": sentences(2)}
    (tmp_path / "data_full.json").write_text(json.dumps(splits))
    domains = {"first": INTENTS[:2], "second": INTENTS[2:]}
    (tmp_path / "domains.json").write_text(json.dumps(domains))
    return Namespace(
        folder=tmp_path,
        encoder=str(tmp_path),
        device="cpu",
        bf16=False,
        jobs=1,
        seeds=[0],
        out=tmp_path / "results",
    )


@pytest.mark.parametrize("row", ["Gaussians, RWalk, LoRA", "Joint training"])
def test_a_row_learns_both_domains(script, args, row):
    settings = {**script.ROWS[row], "head_rate": 0.02}
    (result,) = script.run(args, {row: settings}, "val")
    assert result["average_accuracy"] > 0.9


def test_the_search_chooses_the_rate_on_the_validation_split(script, args):
    rows, space = {"Gaussians": script.ROWS["Gaussians"]}, {
        "rate": [1e-5],
        "strength": [1],
    }
    (result,) = script.run(args, rows, "test", space)
    assert result["config"]["rate"] == 1e-5 and "strength" not in result["config"]
    assert len(list(args.out.glob("trials/*.json"))) == 1


def test_with_lora_the_penalty_holds_adapters_and_head_alone(script, args):
    first, _ = script.load(args.folder, "train", script.Batches(args.encoder))
    strategy = script.make(
        args.encoder, "cpu", first, rate=1e-4, strength=1, protect=1, lora=True
    )
    strategy.train(script.benchmark_from_datasets(train=[first]).train_stream)
    names = set(strategy.plugins[1].importance)
    adapters = {name for name in names if "lora_" in name}
    assert len(adapters) == 4 and names - adapters == {"head.weight", "head.bias"}
