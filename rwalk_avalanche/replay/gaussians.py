"""Mixtures of low-rank Gaussians: fitting one to a class, and drawing from many."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_K_MEANS_ROUNDS = 20
_SAMPLES_PER_DIRECTION = 2  # the fewest, so that the directions cannot span the samples


class Mixture(NamedTuple):
    """A draw is mean + Σ z·direction + noise·z′, for standard normal z and z′.

    Parts and directions that a small class does not fill are zero.
    """

    weights: Tensor  # parts
    means: Tensor  # parts × width
    directions: Tensor  # parts × rank × width, each as long as its deviation
    noise: Tensor  # parts × width: the deviation that the directions leave


def smallest_part(rank: int) -> int:
    """The fewest samples that a part of this rank does not give away."""
    return max(10, _SAMPLES_PER_DIRECTION * (rank + 1))


def fit(samples: Tensor, parts: int, rank: int) -> Mixture:
    """Split the samples by k-means, and give each part its main directions."""
    width = samples.shape[1]
    shapes = (parts,), (parts, width), (parts, rank, width), (parts, width)
    mixture = Mixture(*(samples.new_zeros(shape) for shape in shapes))
    for part, members in enumerate(_split(samples, parts, smallest_part(rank))):
        mixture.weights[part] = len(members) / len(samples)
        mixture.means[part] = members.mean(0)
        scaled = (members - mixture.means[part]) / max(1, len(members) - 1) ** 0.5
        kept = min(rank, width, len(members) // _SAMPLES_PER_DIRECTION - 1)
        if kept > 0:
            sketch = min(kept + 8, *scaled.shape)
            _, lengths, axes = torch.svd_lowrank(scaled, sketch, niter=4)
            mixture.directions[part, :kept] = (axes * lengths).T[:kept]
        left = scaled.square().sum(0) - mixture.directions[part].square().sum(0)
        mixture.noise[part] = left.clamp(min=0).sqrt()
    return mixture


def _split(samples: Tensor, parts: int, smallest: int) -> list[Tensor]:
    """A part with fewer than ``smallest`` samples, as at an outlier, is dissolved."""
    count = max(1, min(parts, len(samples) // (2 * smallest)))
    centres = samples[torch.randperm(len(samples))[:count]]
    rounds = 0
    while True:
        nearest = torch.cdist(samples, centres).argmin(1)
        sizes = nearest.bincount(minlength=len(centres))
        rounds += 1
        if len(centres) > 1 and rounds >= _K_MEANS_ROUNDS and sizes.min() < smallest:
            centres = centres[torch.arange(len(centres)) != sizes.argmin()]
        elif len(centres) == 1 or rounds >= _K_MEANS_ROUNDS:
            return [samples[nearest == part] for part in range(len(centres))]
        else:
            sums = torch.zeros_like(centres).index_add_(0, nearest, samples)
            centres = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centres)


def joined(mixtures: Sequence[Mixture]) -> Mixture:
    """One mixture with the parts of all, in which each weighs the same."""
    return Mixture(*map(torch.cat, zip(*mixtures)))


def draw(mixture: Mixture, count: int) -> tuple[Tensor, Tensor]:
    """``count`` samples, and the part that each came from."""
    parts = torch.multinomial(mixture.weights, count, replacement=True)
    noise, rank = mixture.noise[parts], mixture.directions.shape[1]
    samples = mixture.means[parts].addcmul_(noise, torch.randn_like(noise))
    if rank:  # a weighted sum of rows, without a copy of each part's directions
        rows = parts[:, None] * rank + torch.arange(rank, device=parts.device)
        z = torch.randn(rows.shape, dtype=noise.dtype, device=noise.device)
        directions = mixture.directions.flatten(0, 1)
        samples += F.embedding_bag(rows, directions, mode="sum", per_sample_weights=z)
    return samples, parts
