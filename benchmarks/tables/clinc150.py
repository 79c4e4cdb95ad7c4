"""CLINC150's ten domains as tasks, single-head, on MiniLM with no stored text.

    python benchmarks/tables/clinc150.py FOLDER [--rows NAME ...] [--seeds N ...]

FOLDER has data_full.json and domains.json from github.com/clinc/oos-eval (S. Larson and
others, EMNLP 2019). It needs transformers, and peft for the LoRA row.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import BatchSampler, DataLoader
from transformers import AutoModel, AutoTokenizer

import rwalk_avalanche as rw

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
INTENTS = 150


class Batches:
    """Tokenizes sentences into a padded mapping."""

    def __init__(self, encoder):
        self.encoder, self.tokenizer = encoder, AutoTokenizer.from_pretrained(encoder)

    def __call__(self, samples):
        texts, labels = zip(*samples)
        batch = self.tokenizer(list(texts), padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor(labels)}

    def __reduce__(self):  # a tokenizer's state changes with use, and is large
        return Batches, (self.encoder,)


def load(folder, split, batches):
    """For each domain, a dataset of (sentence, intent number), shortest first."""
    sentences = json.loads((folder / "data_full.json").read_bytes())[split]
    sentences.sort(key=lambda pair: len(batches.tokenizer.tokenize(pair[0])))
    domains = json.loads((folder / "domains.json").read_bytes()).values()
    numbers = {intent: n for n, intent in enumerate(i for d in domains for i in d)}
    for intents in domains:
        samples = [
            (text, numbers[intent]) for text, intent in sentences if intent in intents
        ]
        targets = DataAttribute([label for _, label in samples], "targets")
        yield AvalancheDataset([samples], data_attributes=[targets], collate_fn=batches)


class Features(nn.Module):
    """The mean over a sentence's tokens, at unit length."""

    def __init__(self, encoder, bf16):
        super().__init__()
        self.encoder, self.bf16 = encoder, bf16

    def forward(self, **tokens):
        mask = tokens["attention_mask"]
        with torch.autocast(mask.device.type, torch.bfloat16, enabled=self.bf16):
            states = self.encoder(**tokens).last_hidden_state
        return nn.functional.normalize((states.float() * mask[..., None]).sum(1))


class Classifier(nn.Module):
    def __init__(self, encoder, bf16):
        super().__init__()
        self.features = Features(encoder, bf16)
        self.head = nn.Linear(encoder.config.hidden_size, INTENTS)
        nn.init.zeros_(self.head.weight)

    def forward(self, **tokens):
        return 16 * self.head(self.features(**tokens))


class SimilarLengths(BatchSampler):
    """Random batches of neighbours in a sorted dataset, which need little padding."""

    def __iter__(self):
        count = len(self.sampler)
        places = torch.arange(count) + torch.randn(count) * count / 20
        batches = places.argsort().split(self.batch_size)
        return (batches[index].tolist() for index in torch.randperm(len(batches)))


class TextNaive(Naive):
    """Naive for batches that are mappings."""

    mb_x = property(
        lambda self: {k: v for k, v in self.mbatch.items() if k != "labels"}
    )
    mb_y = property(lambda self: self.mbatch["labels"])

    def _unpack_minibatch(self):
        self.mbatch = {key: part.to(self.device) for key, part in self.mbatch.items()}

    def forward(self):
        return self.model(**self.mb_x)

    def make_train_dataloader(self, **kwargs):
        data = self.adapted_dataset
        order = SimilarLengths(range(len(data)), self.train_mb_size, drop_last=False)
        self.dataloader = DataLoader(
            data, batch_sampler=order, collate_fn=data.collate_fn
        )


def protect_features(rwalk, model, data, strength):
    """What the encoder knows is its features, and it needs no labels to show them."""

    def along_random_direction(features, labels):
        return (features * torch.randn_like(features)).sum()

    # Names must be those of the whole model, so the head is set aside for this pass.
    head, model.head = model.head, nn.Identity()
    rwalk.protect(model, data, along_random_direction, strength=strength, samples=200)
    model.head = head


def make(
    encoder,
    device,
    first_task,
    rate,
    head_rate=2e-3,
    gaussians=False,
    strength=0,
    protect=0,
    lora=False,
    solved=False,
    bf16=False,
):
    # Dropout would make new features noisier than the draws that they train beside.
    no_dropout = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    encoder = AutoModel.from_pretrained(encoder, add_pooling_layer=False, **no_dropout)
    encoder.embeddings.requires_grad_(False)
    if not rate:
        encoder.requires_grad_(False)
    if lora:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(
            LoraConfig(r=8, target_modules=["query", "value"]), encoder
        )
    model = Classifier(encoder, bf16).to(device)
    groups = [
        {"params": model.head.parameters()},
        {"params": encoder.parameters(), "lr": rate},
    ]
    plugins = [rw.LossMaskPlugin("multi")]
    if gaussians:
        gaussians = rw.GaussianReplayPlugin(parts=1, rank=32, layer_name="features")
        plugins = [gaussians, rw.LossMaskPlugin("single")]
    if solved:
        plugins = [rw.SolvedHeadPlugin()]
    if strength:
        fisher = "kronecker" if solved else "online"
        plugins.append(rw.RWalkPlugin(strength, fisher=fisher))
    if protect:
        protect_features(plugins[-1], model, first_task, protect)
    return TextNaive(
        model=model,
        optimizer=torch.optim.Adam(groups, head_rate, fused=True),
        train_mb_size=32,
        train_epochs=0 if solved and not rate else 2,
        eval_mb_size=128,
        device=device,
        plugins=plugins,
        evaluator=EvaluationPlugin(collect_all=False),
    )


ROWS = {
    "Fine-tuning": dict(rate=3e-6),
    "RWalk": dict(rate=1e-5, strength=30),
    "RWalk, protect": dict(rate=1e-5, strength=30, protect=30),
    "Frozen, Gaussians": dict(rate=0, gaussians=True),
    "Gaussians": dict(rate=1e-6, gaussians=True),
    "Gaussians, RWalk": dict(rate=3e-6, gaussians=True, strength=0.3),
    "Gaussians, RWalk, LoRA": dict(rate=3e-5, gaussians=True, strength=0.3, lora=True),
    "Frozen, solved head": dict(rate=0, solved=True),
    "Solved head, RWalk-K": dict(rate=1e-5, solved=True, strength=0.1),
    "Joint training": dict(rate=3e-5),
}
SEARCH = {"rate": [1e-6, 3e-6, 1e-5, 3e-5], "strength": [0.3, 3, 30]}


def run(args, rows, split, space=()):
    """The results of these rows on the split "val" or "test".

    :param space: settings to choose on "val", for the rows that have them.
    """
    batches, results = Batches(args.encoder), []
    parts = {"train", split, *(["val"] if space else [])}
    data_sets = {part: list(load(args.folder, part, batches)) for part in sorted(parts)}
    train = data_sets["train"]
    for joint in False, True:
        streams = data_sets
        if joint:
            streams = {name: [sum(data[1:], data[0])] for name, data in streams.items()}
        methods = {
            name: rw.Method(
                partial(make, device=args.device, first_task=train[0]),
                {
                    "encoder": args.encoder,
                    "bf16": args.bf16,
                    **{k: v for k, v in settings.items() if not (v and k in space)},
                },
                {key: space[key] for key in space if settings.get(key)},
            )
            for name, settings in rows.items()
            if name.startswith("Joint") == joint
        }
        if methods:
            found = rw.compare(
                methods,
                benchmark_from_datasets(**streams),
                seeds=args.seeds,
                head="single",
                stream=split,
                dataset="CLINC150",
                out=args.out,
                resume=True,
                trials=4,
                jobs=args.jobs,
            )
            print(found)
            results += found
    return results


def parse():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("folder", type=Path)
    cli.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    cli.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    cli.add_argument("--encoder", default=ENCODER)
    cli.add_argument("--device", default="cpu")
    cli.add_argument("--bf16", action="store_true", help="where the hardware has it")
    cli.add_argument("--jobs", type=int, default=1)
    cli.add_argument("--out", type=Path, default="results/clinc150")
    cli.add_argument("--search", action="store_true", help="choose the rate and λ anew")
    return cli.parse_args()


if __name__ == "__main__":
    args = parse()
    run(
        args,
        {name: ROWS[name] for name in args.rows},
        "test",
        SEARCH if args.search else (),
    )
