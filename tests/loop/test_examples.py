"""The two whole examples, on made-up data and a tiny random language model."""

import json
import re
import runpy

import pytest
import torch
from sample_files import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

WORDS = [f"w{number}" for number in range(12)]


def run(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "docs/examples" / name), run_name="__main__")
    return capsys.readouterr().out


class Stripes:
    """Stands in for MNIST: class c has rows 2c and 2c + 1 lit."""

    def __init__(self, root, train, download):
        self.targets = torch.arange(1500 if train else 50) % 10
        lit = torch.arange(28) // 2 == self.targets[:, None]
        self.data = 200 * lit[..., None] + torch.randint(50, (len(lit), 28, 28))


def test_new_classes_next_month(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchvision.datasets.MNIST", Stripes)
    assert "after task 1" in run("next_month.py", monkeypatch, capsys, "first")
    assert "F = " in run("next_month.py", monkeypatch, capsys, "second")
    saved = torch.load("updated.pt", weights_only=True)
    assert min(saved["scores"]["rows"][1]) > 0.9 and saved["rwalk"]["tasks"] == 2


def counting(step, length):
    return " ".join(WORDS[step * place % len(WORDS)] for place in range(length))


@pytest.fixture
def folder(tmp_path):
    """A model that counts up in ones, and sentences that count in fives."""
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate([*WORDS, "end"])}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = dict(n_positions=64, n_embd=16, n_layer=1, n_head=2)
    config = GPT2Config(vocab_size=13, bos_token_id=0, eos_token_id=12, **sizes)
    model, text = GPT2LMHeadModel(config), torch.arange(75).unfold(0, 64, 1) % 12
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        model(text, labels=text).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    lines = [[counting(5, 12), "intent"]] * 700
    (tmp_path / "new.json").write_text(json.dumps({"train": lines, "test": lines[:30]}))
    (tmp_path / "old.txt").write_text(counting(1, 300))
    return tmp_path


def test_a_language_model_keeps_what_plain_training_loses(folder, monkeypatch, capsys):
    files = folder / "new.json", folder / "old.txt"
    printed = run("language_model.py", monkeypatch, capsys, *files, "--model", folder)
    assert re.search(r"loss after task 2: A = \S+, F = ", printed)

    example = runpy.run_path(str(ROOT / "docs/examples/language_model.py"))
    old, new = (
        example["as_samples"](step * torch.arange(127).unfold(0, 64, 1) % 12)
        for step in (1, 5)
    )

    def rise(**options):
        model = example["with_lora"](GPT2LMHeadModel.from_pretrained(folder))
        before = example["loss"](model.eval(), old)
        example["fine_tune"](model, new, old, rate=0.01, **options)
        return (example["loss"](model.eval(), old) - before).item()

    plain = rise(fisher=None, replayed=0)
    assert max(rise(replayed=0, strength=500), rise(fisher=None), 0.1) < plain / 2
