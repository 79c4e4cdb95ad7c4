"""The paper's two networks, as described and as its code has them, and ResNets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from avalanche.models import MultiHeadClassifier, MultiTaskModule, SlimResNet18
from torch import Tensor, nn
from torchvision.models import resnet18

# The first author's code centres pixels on a scale of 0 to 1, where CIFAR-100 has this
# deviation, and does not standardise them.
_PIXEL_DEVIATION = 0.267


class Network(nn.Module):
    """A feature extractor φ under one linear layer."""

    bf16 = False
    augment: Callable[[Tensor], Tensor] | None = None  # applied in train mode

    def __init__(self, features: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.features, self.classifier = features, classifier
        self.convolutional = any(isinstance(m, nn.Conv2d) for m in features.modules())

    def forward(self, x: Tensor, *task_labels: Tensor) -> Tensor:
        if self.training and self.augment is not None:
            x = self.augment(x)
        if self.convolutional:
            x = x.contiguous(memory_format=torch.channels_last)
        if not self.bf16:
            return self.classifier(self.features(x), *task_labels)
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.classifier(self.features(x), *task_labels).float()


class TaskHeads(MultiTaskModule):
    """``network``, with a head for each task label in place of its classifier."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        network.classifier = MultiHeadClassifier(network.classifier.in_features)
        self.network = network

    def forward(self, x: Tensor, task_labels: Tensor) -> Tensor:
        return self.network(x, task_labels)


class _Scale(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _PIXEL_DEVIATION * x


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.MaxPool2d(2),  # commutes with ReLU, which then has a quarter of the work
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
    ]


def _features(name: str, shape: Sequence[int]) -> tuple[nn.Module, int]:
    """Build φ, and count its outputs."""
    if name.endswith("mlp"):
        hidden = nn.Linear(math.prod(shape), 256), nn.ReLU(), nn.Linear(256, 256)
        return nn.Sequential(nn.Flatten(), *hidden, nn.ReLU()), 256
    channels, height, width = shape
    if name == "slim-resnet18":
        if tuple(shape) != (3, 32, 32):
            raise ValueError(
                f"{name} needs colour images of 32 × 32, got {list(shape)}"
            )
        slim = SlimResNet18(1)
        width, slim.linear = slim.linear.in_features, nn.Identity()
        return slim, width
    if name.startswith("resnet18"):
        trunk = resnet18()
        trunk.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
        if name == "resnet18-cifar":  # the usual form for small images
            trunk.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
            trunk.maxpool = nn.Identity()
        trunk.fc = nn.Identity()
        return trunk, 512
    layers, depth = [*_block(channels, 32), *_block(32, 64)], 64
    if name == "author-cnn":
        fifth, depth = nn.Conv2d(64, 512, 3, padding=1), 512
        layers = [_Scale(), *layers, fifth, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten()), depth * (height // 4) * (width // 4)


def build_model(name: str, shape: Sequence[int], classes: int) -> Network:
    """Build a new network for samples of the given shape."""
    features, width = _features(name, shape)
    network = Network(features, nn.Linear(width, classes))
    if name.startswith("author-"):
        for part, values in network.named_parameters():
            if part.endswith("bias"):
                nn.init.constant_(values, 0.1)
            else:
                nn.init.trunc_normal_(values, std=0.1, a=-0.2, b=0.2)
    return network
