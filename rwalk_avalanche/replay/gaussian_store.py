"""A mixture of Gaussians for each class, kept in place of its samples."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.checks import check_count
from ..core.labels import TaskClass
from ..core.no_trace import own_randomness
from . import gaussians

_MOST_SAMPLES = 20_000  # that one fit uses
_FEWEST_SAMPLES = 3  # the mean and deviation of fewer are the samples themselves


class ClassModel(NamedTuple):
    """One class."""

    mixture: gaussians.Mixture
    samples: int  # that it stands for


class GaussianStore:
    """Fits each class, and draws from all.

    :param components: the most Gaussians for a class.
    :param rank: the directions of each.
    """

    def __init__(self, components: int, rank: int) -> None:
        self.components = check_count("parts", components, low=1)
        self.rank = check_count("rank", rank)
        self.shape: list[int] = []  # of one sample
        self.keep({})

    def keep(self, classes: Mapping[TaskClass, ClassModel]) -> None:
        """Hold these classes in place of all others."""
        self.classes = classes
        self._joined: tuple[gaussians.Mixture, Tensor] | None = None  # and its keys

    def copy(self) -> GaussianStore:
        """One that later tasks do not change."""
        return copy.copy(self)

    def check_shape(self, shape: Sequence[int]) -> None:
        """Refuse samples of another shape than the stored classes have."""
        if self.classes and list(shape) != self.shape:
            raise ValueError(
                f"the Gaussians are of shape {self.shape}, "
                f"and the samples {list(shape)}"
            )

    def check_size(self, key: TaskClass, count: int) -> None:
        """Refuse a new class whose Gaussian would be a copy of its samples."""
        if key not in self.classes and count < _FEWEST_SAMPLES:
            raise ValueError(
                f"class {key[1]} has {count} samples, which its Gaussian would give "
                f"away: it needs {_FEWEST_SAMPLES}. Keep exemplars instead."
            )

    def fitted(
        self, key: TaskClass, count: int, read: Callable[[list[int]], Tensor]
    ) -> ClassModel:
        """A class's model with ``count`` new samples, which ``read`` gives by index.

        A returning class is fitted to its new samples, and to draws for the old.
        """
        old = self.classes.get(key)
        total = count + (old.samples if old else 0)
        share = min(1, _MOST_SAMPLES / total)
        with own_randomness(seed=0):
            chosen = torch.randperm(count)[: max(1, round(share * count))]
            values = read(chosen.sort()[0].tolist())
            self.check_shape(values.shape[1:])
            self.shape, samples = list(values.shape[1:]), values.flatten(1).float()
            if not samples.isfinite().all():
                raise ValueError(f"class {key[1]} has samples that are not finite")
            if old:
                draws = gaussians.draw(old.mixture, max(1, round(share * old.samples)))
                samples = torch.cat([samples, draws[0]])
            return ClassModel(gaussians.fit(samples, self.components, self.rank), total)

    def draw(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Samples of all classes alike, and the (task, label) of each."""
        if self._joined is None:
            mixtures = [model.mixture for model in self.classes.values()]
            keys = [key for key, m in zip(self.classes, mixtures) for _ in m.weights]
            self._joined = gaussians.joined(mixtures), torch.tensor(keys)
        whole = gaussians.Mixture(*(tensor.to(device) for tensor in self._joined[0]))
        self._joined = whole, self._joined[1].to(device)
        draws, components = gaussians.draw(whole, count)
        return draws.view(count, *self.shape), self._joined[1][components]

    def encode(self) -> dict[str, Any]:
        """As tensors and plain values."""
        classes = [
            {"task": task, "label": label, "samples": samples, **mixture._asdict()}
            for (task, label), (mixture, samples) in self.classes.items()
        ]
        return {"rank": self.rank, "shape": self.shape, "classes": classes}

    def decode(self, state: Mapping[str, Any]) -> None:
        """Hold what :meth:`encode` returned."""
        fields = gaussians.Mixture._fields
        self.shape = list(state["shape"])
        self.keep(
            {
                (own["task"], own["label"]): ClassModel(
                    gaussians.Mixture(*(own[field].cpu() for field in fields)),
                    own["samples"],
                )
                for own in state["classes"]
            }
        )
