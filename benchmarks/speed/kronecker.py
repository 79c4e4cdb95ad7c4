"""What the Kronecker penalty costs besides a step's time, on ResNet-18 and distilgpt2.

Sizes are in multiples of the model's, after a task on random data. Times are ratios to
a plain step: of 64 images, or of 256 tokens. Operations are those that compute, and so
would each launch a kernel on a GPU.
"""

from copy import deepcopy
from statistics import median

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset, default_collate
from transformers import AutoModelForCausalLM

from benchmarks.speed.timing import parser, peak_bytes, save, seconds, tensor_bytes
from rwalk_avalanche import RWalk
from rwalk_avalanche.bench.paper.models import build_model

ROUNDS = 12
TEXT = [{"input_ids": row, "labels": row} for row in torch.randint(50257, (32, 64))]
IMAGES = TensorDataset(torch.randn(2000, 3, 32, 32), torch.arange(2000) % 100)


def resnet18():
    return build_model("resnet18", (3, 32, 32), 100)


def distilgpt2():
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def distilgpt2_with_lora():
    config = LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True)
    return get_peft_model(distilgpt2(), config).train()


def step(model, optimizer, data):
    optimizer.zero_grad()
    if data is IMAGES:
        x, y = data[:64]
        F.cross_entropy(model(x), y).backward()
    else:
        model(**default_collate(TEXT[:4])).loss.backward()
    optimizer.step()


def end_of_task(rwalk, data):
    """Measure the passes that end a task, and the size of what they leave."""
    model = rwalk.model
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    plain_step = median(seconds(step, model, optimizer, data) for _ in range(3))

    def measure_end(measure):
        task = rwalk.task(optimizer, data)
        task.__enter__()
        step(model, optimizer, data)
        return measure(task.__exit__, None, None, None)

    size = sum(weight.nbytes for weight in model.parameters())
    figures = {
        "plain_steps": measure_end(seconds) / plain_step,
        "peak": measure_end(peak_bytes) / size,
    }
    model.zero_grad()
    rwalk.model = None
    figures["held"] = tensor_bytes(rwalk) / size
    figures["state_dict"] = tensor_bytes(rwalk.state_dict()) / size
    return figures


class Operations(TorchDispatchMode):
    """Counts the operations in a block, without views and empty tensors."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = str(operation)
        self.count += not (operation.is_view or "empty" in name or "profiler" in name)
        return operation(*args, **(kwargs or {}))


def added_operations(rwalk):
    """Count what a step gains, with BatchNorm training and with it in eval mode."""
    model = rwalk.model
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)

    def count(is_training):
        model.train(is_training)
        step(model, optimizer, IMAGES)
        with Operations() as operations:
            step(model, optimizer, IMAGES)
        return operations.count

    with rwalk.task(optimizer, IMAGES):
        step(model, optimizer, IMAGES)
    plain = count(True), count(False)
    with rwalk.task(optimizer, IMAGES):
        ours = count(True), count(False)
    return {"all": ours[0] - plain[0], "without_batch_norm": ours[1] - plain[1]}


def lora_step_ratio():
    model = distilgpt2_with_lora()
    ours, plain = (
        (m, torch.optim.Adam(m.parameters()), TEXT) for m in (model, deepcopy(model))
    )
    rwalk = RWalk(model, fisher="kronecker", fisher_samples=1)
    rwalk.protect(DataLoader(TEXT[:8], 4))
    with rwalk.task(ours[1], TEXT):
        return median(
            seconds(step, *ours) / seconds(step, *plain) for _ in range(ROUNDS)
        )


TASKS = {
    "resnet18": (resnet18, IMAGES),
    "distilgpt2_lora": (distilgpt2_with_lora, DataLoader(TEXT, 4)),
    "distilgpt2": (distilgpt2, DataLoader(TEXT, 4)),
}

if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    counted = RWalk(resnet18(), fisher="kronecker", fisher_samples=8)
    figures = {
        "lora_step_ratio": lora_step_ratio(),
        "resnet18_added_operations": added_operations(counted),
    }
    for name, (make_model, data) in TASKS.items():
        figures[name] = end_of_task(RWalk(make_model(), fisher="kronecker"), data)
    save(args.out, "kronecker", figures)
