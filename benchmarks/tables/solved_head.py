"""ImageNet's ResNet-18 learns CIFAR-100 in ten tasks, with one head and no samples.

It has 100 training images a class, at 64 pixels. Validation has 50 others of each
class. Lines already in the output are not run again.
"""

from functools import cache

import torch
from avalanche.benchmarks import nc_benchmark
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

from benchmarks.mnist import naive
from benchmarks.runs import Lines, parse
from rwalk_avalanche import (
    AccuracyMatrix,
    InMemoryPlugin,
    RWalkPlugin,
    SolvedHeadPlugin,
)
from rwalk_avalanche.bench.paper.data import load_data

STEPS, RATE, HEAD_RATE = 50, 5e-5, 1e-2  # the rates were chosen on validation data
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
ROWS = {
    "frozen and solved": lambda: [SolvedHeadPlugin()],
    "kronecker and solved": lambda: [
        RWalkPlugin(fisher="kronecker"),
        SolvedHeadPlugin(),
    ],
}

args = parse(__doc__, seeds=["21"], dataset="cifar100")
lines = Lines(args.out / "solved_head.csv", ["row", "split", "seed"], ["accuracy"])


@cache
def datasets(split):
    data = load_data("cifar100", args.data_root)
    x, y = torch.as_tensor(data.x), torch.as_tensor(data.y).long()
    x = (x / 255 - MEAN[:, None, None]) / DEVIATION[:, None, None]
    by_class = y[: data.train_size].argsort(stable=True).view(100, -1)
    test = torch.arange(data.train_size, len(y))
    parts = by_class[:, :100], test if split == "test" else by_class[:, -50:]
    return [TensorDataset(x[rows.flatten()], y[rows.flatten()]) for rows in parts]


class WithKeptStatistics(nn.Sequential):
    """Its BatchNorm layers stay in eval mode, with ImageNet's statistics."""

    def train(self, mode=True):
        return super().train(False)


def pretrained():
    network = resnet18()
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    network.load_state_dict(load_file(weights))
    network.fc = nn.Linear(512, 100)
    model = WithKeptStatistics(nn.Upsample(64, mode="bilinear"), network)
    return model.to(memory_format=torch.channels_last)


def train(row, split, seed):
    known, test = datasets(split)
    torch.manual_seed(seed)
    model, is_frozen = pretrained(), row.startswith("frozen")
    plugins = [*ROWS[row](), InMemoryPlugin(steps=STEPS)]
    strategy = naive(model, plugins, eval_mb_size=100, train_epochs=int(not is_frozen))
    *backbone, weight, bias = model.parameters()
    groups = {"params": backbone, "lr": RATE}, {"params": [weight, bias]}
    strategy.optimizer = torch.optim.Adam(groups, HEAD_RATE)
    stream = nc_benchmark(known, test, 10, False, shuffle=False).train_stream
    for experience in stream:
        strategy.optimizer.state.clear()
        strategy.train(experience)
    return [100 * AccuracyMatrix().evaluate(model, [test])[0]]


torch.set_num_threads(1)
for row in ROWS:
    for seed in args.seeds:
        print(row, lines.result(train, row, "test", int(seed)))
