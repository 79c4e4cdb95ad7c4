"""A mixture of low-rank Gaussians for each class: fitting, drawing and storing."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._base.checks import check_count
from .._base.labels import TaskClass
from .._base.no_trace import own_randomness
from .._stored.states import State, upgraded
from ..heads.statistics import Drift, FeatureSums

_K_MEANS_ROUNDS = 20
_SAMPLES_PER_DIRECTION = 2  # the fewest, so that the directions cannot span the samples


class Mixture(NamedTuple):
    """A draw is mean + Σ z·direction + noise·z′, for standard normal z and z′.

    Components and directions that a small class does not fill are zero.
    """

    weights: Tensor  # components
    means: Tensor  # components × width
    directions: Tensor  # components × rank × width, each as long as its deviation
    noise: Tensor  # components × width: the deviation that the directions leave


def smallest_component(rank: int) -> int:
    """Count the fewest samples that a component of this rank does not give away."""
    return max(10, _SAMPLES_PER_DIRECTION * (rank + 1))


def fit(samples: Tensor, components: int, rank: int) -> Mixture:
    """Split the samples by k-means, and give each component its main directions."""
    width = samples.shape[1]
    shapes = (
        (components,),
        (components, width),
        (components, rank, width),
        (components, width),
    )
    mixture = Mixture(*(samples.new_zeros(shape) for shape in shapes))
    for component, members in enumerate(
        _split(samples, components, smallest_component(rank))
    ):
        mixture.weights[component] = len(members) / len(samples)
        mixture.means[component] = members.mean(0)
        scaled = (members - mixture.means[component]) / max(1, len(members) - 1) ** 0.5
        kept = min(rank, width, len(members) // _SAMPLES_PER_DIRECTION - 1)
        if kept > 0:
            sketch = min(kept + 8, *scaled.shape)
            _, lengths, axes = torch.svd_lowrank(scaled, sketch, niter=4)
            mixture.directions[component, :kept] = (axes * lengths).T[:kept]
        left = scaled.square().sum(0) - mixture.directions[component].square().sum(0)
        mixture.noise[component] = left.clamp(min=0).sqrt()
    return mixture


def _split(samples: Tensor, components: int, smallest: int) -> list[Tensor]:
    """Split by k-means. A part under ``smallest``, as at an outlier, is dissolved."""
    count = max(1, min(components, len(samples) // (2 * smallest)))
    centres = samples[torch.randperm(len(samples))[:count]]
    rounds = 0
    while True:
        nearest = torch.cdist(samples, centres).argmin(1)
        sizes = nearest.bincount(minlength=len(centres))
        rounds += 1
        if len(centres) > 1 and rounds >= _K_MEANS_ROUNDS and sizes.min() < smallest:
            centres = centres[torch.arange(len(centres)) != sizes.argmin()]
        elif len(centres) == 1 or rounds >= _K_MEANS_ROUNDS:
            return [samples[nearest == component] for component in range(len(centres))]
        else:
            sums = torch.zeros_like(centres).index_add_(0, nearest, samples)
            centres = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centres)


def carried(mixture: Mixture, drift: Drift) -> Mixture:
    """Move a mixture along with the features. Its noise stays diagonal."""
    moved_variances = mixture.noise.square() @ drift.matrix.square()
    variances = moved_variances + drift.residual.diagonal().clamp(min=0)
    directions = mixture.directions @ drift.matrix
    return Mixture(mixture.weights, drift(mixture.means), directions, variances.sqrt())


def joined(mixtures: Sequence[Mixture]) -> Mixture:
    """Make one mixture of the components of all, in which each weighs the same."""
    return Mixture(*map(torch.cat, zip(*mixtures)))


def draw(mixture: Mixture, count: int) -> tuple[Tensor, Tensor]:
    """Draw ``count`` samples, and the component that each came from."""
    components = torch.multinomial(mixture.weights, count, replacement=True)
    noise, rank = mixture.noise[components], mixture.directions.shape[1]
    samples = mixture.means[components].addcmul_(noise, torch.randn_like(noise))
    if rank:  # a weighted sum of rows, without a copy of each component's directions
        rows = components[:, None] * rank + torch.arange(rank, device=components.device)
        z = torch.randn(rows.shape, dtype=noise.dtype, device=noise.device)
        directions = mixture.directions.flatten(0, 1)
        samples += F.embedding_bag(rows, directions, mode="sum", per_sample_weights=z)
    return samples, components


_MOST_SAMPLES = 20_000  # that one fit uses
_FEWEST_SAMPLES = 3  # the mean and deviation of fewer are the samples themselves


class ClassModel(NamedTuple):
    """One class."""

    mixture: Mixture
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
        self._joined: tuple[Mixture, Tensor] | None = None  # and its keys

    def copy(self) -> GaussianStore:
        """Make a store that later tasks do not change."""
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
        """Fit a class with ``count`` new samples, which ``read`` gives by index.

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
                draws = draw(old.mixture, max(1, round(share * old.samples)))
                samples = torch.cat([samples, draws[0]])
            return ClassModel(fit(samples, self.components, self.rank), total)

    def follow(self, before: Tensor, after: Tensor) -> None:
        """Move all classes as these samples' features have moved."""
        before, after = before.flatten(1).float(), after.flatten(1).float()
        if before.equal(after):
            return
        sums = FeatureSums(after[0], classes=0, has_drift=True, is_share=False)
        sums.add(before, after, None)
        drift = sums.drift()
        self.keep(
            {
                key: ClassModel(carried(mixture, drift), samples)
                for key, (mixture, samples) in self.classes.items()
            }
        )

    def draw(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Draw samples of all classes alike, and the (task, label) of each."""
        if self._joined is None:
            mixtures = [model.mixture for model in self.classes.values()]
            keys = [key for key, m in zip(self.classes, mixtures) for _ in m.weights]
            self._joined = joined(mixtures), torch.tensor(keys)
        whole = Mixture(*(tensor.to(device) for tensor in self._joined[0]))
        self._joined = whole, self._joined[1].to(device)
        draws, components = draw(whole, count)
        return draws.view(count, *self.shape), self._joined[1][components]

    def encode(self) -> State:
        """Write the classes as tensors and plain values."""
        classes = [
            {"task": task, "label": label, "samples": samples, **mixture._asdict()}
            for (task, label), (mixture, samples) in self.classes.items()
        ]
        return {"rank": self.rank, "shape": self.shape, "classes": classes}

    def decode(self, state: State) -> None:
        """Hold what :meth:`encode` returned."""
        if state["rank"] != self.rank:
            raise ValueError(f"the state is for rank={state['rank']}, not {self.rank}")
        fields = Mixture._fields
        self.shape = list(state["shape"])
        self.keep(
            {
                (entry["task"], entry["label"]): ClassModel(
                    Mixture(*(entry[field].cpu() for field in fields)),
                    entry["samples"],
                )
                for entry in state["classes"]
            }
        )

    @classmethod
    def from_pickled(cls, pickled: State, kind: str) -> GaussianStore:
        """Make a store from its owner's state, which has ``components`` added."""
        state = upgraded(pickled, kind)
        store = cls(state["components"], state["rank"])
        store.decode(state)
        return store
