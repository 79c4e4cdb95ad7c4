"""Image data and files that several test modules need."""

import csv
import struct
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metric_results import MetricValue
from PIL import Image
from torchvision import transforms
from torchvision.datasets import VisionDataset

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"


class Pictures(VisionDataset):
    def __init__(self, transform=None):
        super().__init__(transform=transform)
        self.data = np.random.RandomState(0).randint(
            256, size=(24, 1, 5), dtype=np.uint8
        )
        self.targets = [i % 6 for i in range(24)]

    def __len__(self):
        return 24

    def __getitem__(self, index):
        image = Image.fromarray(self.data[index])
        return self.transform(image) if self.transform else image, self.targets[index]


FLAT = transforms.Compose([transforms.ToTensor(), torch.flatten])


JITTER = transforms.Compose([FLAT, lambda x: x + torch.rand(5)])


def pictures(data=None, **options):
    data = data or Pictures()
    options = options or dict(train_transform=JITTER, eval_transform=FLAT)
    return nc_benchmark(
        data, data, 3, True, seed=1, class_ids_from_zero_in_each_exp=True, **options
    ).train_stream


def pixels(count, *shape, seed=0):
    return np.random.RandomState(seed).randint(
        256, size=(count, *shape), dtype=np.uint8
    )


def write_mnist(root, learnable=False):
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for name, count in ("train", 60), ("t10k", 30):
        x, y = (
            pixels(count, 28, 28, seed=count),
            np.arange(count, dtype=np.uint8) * 3 % 10,
        )
        if learnable:  # each class is a coarse pattern of its own, under some noise
            patterns = (pixels(10, 4, 4) > 170).repeat(7, 1).repeat(7, 2)
            x = (224 * patterns[y] + x // 8).astype(np.uint8)
        (raw / f"{name}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, count, 28, 28) + x.tobytes()
        )
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, count) + y.tobytes()
        )


def rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def log(logger, **values):
    logger.log_metrics([MetricValue(None, k, v, 7) for k, v in values.items()])
