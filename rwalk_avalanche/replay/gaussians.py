"""Mixtures of low-rank Gaussians: fitting one to a class, and drawing from many."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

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
    """The fewest samples that a component of this rank does not give away."""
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
    """One with fewer than ``smallest`` samples, as at an outlier, is dissolved."""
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


def joined(mixtures: Sequence[Mixture]) -> Mixture:
    """One mixture with the components of all, in which each weighs the same."""
    return Mixture(*map(torch.cat, zip(*mixtures)))


def draw(mixture: Mixture, count: int) -> tuple[Tensor, Tensor]:
    """``count`` samples, and the component that each came from."""
    components = torch.multinomial(mixture.weights, count, replacement=True)
    noise, rank = mixture.noise[components], mixture.directions.shape[1]
    samples = mixture.means[components].addcmul_(noise, torch.randn_like(noise))
    if rank:  # a weighted sum of rows, without a copy of each component's directions
        rows = components[:, None] * rank + torch.arange(rank, device=components.device)
        z = torch.randn(rows.shape, dtype=noise.dtype, device=noise.device)
        directions = mixture.directions.flatten(0, 1)
        samples += F.embedding_bag(rows, directions, mode="sum", per_sample_weights=z)
    return samples, components
