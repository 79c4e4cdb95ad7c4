"""The size of the Kronecker state, and a LoRA step of distilgpt2 under its protect.

Sizes are in multiples of the model's, after a task on random data. The time is the
median ratio to a plain step of 256 tokens, the two taking turns.
"""

from copy import deepcopy
from statistics import median

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, default_collate
from transformers import AutoModelForCausalLM

from benchmarks.speed.timing import parser, save, seconds, tensor_bytes
from rwalk_avalanche import RWalk
from rwalk_avalanche.bench.models import build_model

ROUNDS = 12
TEXT = [{"input_ids": row, "labels": row} for row in torch.randint(50257, (8, 64))]


def distilgpt2():
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def sizes(model, data):
    for fisher in "online", "kronecker":
        rwalk = RWalk(model, fisher=fisher)
        with rwalk.task(optimizer := torch.optim.Adam(model.parameters()), data):
            for weight in model.parameters():
                weight.grad = torch.ones_like(weight)
            optimizer.step()
        model.zero_grad()
        size, rwalk.model = sum(weight.nbytes for weight in model.parameters()), None
        held, saved = (tensor_bytes(own) / size for own in (rwalk, rwalk.state_dict()))
        yield fisher, {"held": held, "state_dict": saved}


def step(model, optimizer):
    optimizer.zero_grad()
    model(**default_collate(TEXT[:4])).loss.backward()
    optimizer.step()


def step_ratio():
    config = LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True)
    model = get_peft_model(distilgpt2(), config).train()
    ours, plain = (
        (m, torch.optim.Adam(m.parameters())) for m in (model, deepcopy(model))
    )
    rwalk = RWalk(model, fisher="kronecker", fisher_samples=1)
    rwalk.protect(DataLoader(TEXT, 4))
    with rwalk.task(ours[1], TEXT):
        return median(
            seconds(step, *ours) / seconds(step, *plain) for _ in range(ROUNDS)
        )


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    images = torch.utils.data.TensorDataset(
        torch.randn(200, 3, 32, 32), torch.arange(200) % 100
    )
    figures = {
        "lora_step_ratio": step_ratio(),
        "resnet18": dict(sizes(build_model("resnet18", (3, 32, 32), 100), images)),
        "distilgpt2": dict(sizes(distilgpt2(), DataLoader(TEXT, 4))),
    }
    save(args.out, "kronecker", figures)
