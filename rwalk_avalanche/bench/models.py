"""The paper's two networks, and ResNet-18."""

from __future__ import annotations

import math
from typing import Sequence

from avalanche.models import MultiHeadClassifier, MultiTaskModule
from torch import Tensor, nn
from torchvision.models import resnet18


class Network(nn.Module):
    """A feature extractor φ under one linear layer."""

    def __init__(self, features: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.features = features
        self.classifier = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


class TaskHeads(MultiTaskModule):
    """The features of ``network`` under a head for each task label."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.features = network.features
        self.classifier = MultiHeadClassifier(network.classifier.in_features)

    def forward(self, x: Tensor, task_labels: Tensor) -> Tensor:
        return self.classifier(self.features(x), task_labels)


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.MaxPool2d(2),  # commutes with ReLU, which then has a quarter of the work
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
    ]


def build_model(name: str, shape: Sequence[int], classes: int) -> Network:
    """A new network for samples of the given shape."""
    if name == "mlp":
        hidden = nn.Linear(math.prod(shape), 256), nn.ReLU(), nn.Linear(256, 256)
        return Network(nn.Sequential(nn.Flatten(), *hidden, nn.ReLU()), 256, classes)
    channels, height, width = shape
    if name == "cnn":
        layers = nn.Sequential(*_block(channels, 32), *_block(32, 64), nn.Flatten())
        return Network(layers, 64 * (height // 4) * (width // 4), classes)
    trunk = resnet18()
    trunk.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    trunk.fc = nn.Identity()
    return Network(trunk, 512, classes)
