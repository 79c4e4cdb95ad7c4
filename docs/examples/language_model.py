"""distilgpt2 with LoRA learns CLINC150's sentences, and keeps its English.

    python language_model.py data_full.json wikitext2.txt

The first file is from github.com/clinc/oos-eval (S. Larson and others, EMNLP 2019). The
second is any English text, which is only measured on. What the model knows is taken
from text that it writes itself.
"""

import argparse
import json
import random
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)

from rwalk_avalanche import AccuracyMatrix, EWCPlusPlus, ExemplarMemory

MODEL, LENGTH, BATCH = "distilbert/distilgpt2", 64, 4


def as_samples(rows):
    return [{"input_ids": row, "labels": row} for row in rows]


def blocks(tokenizer, text, count):
    """So many runs of LENGTH tokens, from all over the text."""
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.unfold(0, LENGTH, LENGTH)
    return as_samples(rows[:: max(1, len(rows) // count)][:count].clone())


def sentences(path, split):
    texts = [text for text, _ in json.loads(Path(path).read_bytes())[split]]
    random.Random(0).shuffle(texts)
    return "\n".join(texts)


def own_text(model, count):
    """Samples of the model's own distribution, with nothing cut from its tail."""
    start = torch.full((count, 1), model.config.bos_token_id)
    options = {"do_sample": True, "top_k": 0, "pad_token_id": model.config.eos_token_id}
    lengths = {"min_length": LENGTH, "max_length": LENGTH}
    rows = (
        model.generate(
            tokens, attention_mask=torch.ones_like(tokens), **options, **lengths
        )
        for tokens in start.split(32)
    )
    return as_samples(torch.cat([*rows]))


def with_lora(model):
    config = LoraConfig(
        r=16, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True
    )
    return get_peft_model(model, config)


def loss(model, data):
    """In nats a token."""
    batches = DataLoader(data, BATCH)
    total = sum(
        model(**{key: tokens.to(model.device) for key, tokens in batch.items()}).loss
        * len(batch["labels"])
        for batch in batches
    )
    return total / len(data)


def fine_tune(
    model, new, tokens, *, fisher="kronecker", replayed=64, rate=1e-3, **protect
):
    """One epoch on the new text.

    :param fisher: the kind of ``protect``, or None for none.
    :param replayed: how many of the model's own samples join the new ones.
    """
    memory = ExemplarMemory(replayed, repeats=1)
    memory.add(model, tokens)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, task = torch.optim.Adam(trained, rate), nullcontext()
    if fisher is not None:
        ewc = EWCPlusPlus(model, fisher=fisher, fisher_samples=16)
        ewc.protect(DataLoader(tokens, BATCH), **protect)
        task = ewc.task(optimizer, DataLoader(new, BATCH))
    with tempfile.TemporaryDirectory() as folder, task:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        pool = memory.join(new)
        trainer = Trainer(
            model, arguments, train_dataset=pool, optimizers=(optimizer, None)
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clinc150")
    parser.add_argument("english", type=Path)
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    english = blocks(tokenizer, args.english.read_text("utf-8"), 64)
    new = blocks(tokenizer, sentences(args.clinc150, "train"), 320)
    held_out = blocks(tokenizer, sentences(args.clinc150, "test"), 32)

    tokens, model = own_text(model, 128), with_lora(model)
    scores = AccuracyMatrix(loss, lower_is_better=True)
    scores.evaluate(model, [english])  # what the model knew counts as task 1
    fine_tune(model, new, tokens)
    print(
        "Loss on English and on the new text:",
        scores.evaluate(model, [english, held_out]),
    )
    print(scores)


if __name__ == "__main__":
    main()
