"""Augmentation of whole batches, with a separate draw for each image."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F


def _shift(x: Tensor, most: int) -> Tensor:
    count, _, height, width = x.shape
    padded = F.pad(x, [most] * 4, mode="replicate")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    down, right = torch.randint(2 * most + 1, (2, count), device=x.device)
    return windows[torch.arange(count, device=x.device), :, down, right]


def _warp(x: Tensor) -> Tensor:
    """A random affine map, each of its six entries within 0.15 of the identity's."""
    noise = torch.empty(len(x), 2, 3, device=x.device).uniform_(-0.15, 0.15)
    maps = noise + torch.eye(2, 3, device=x.device)
    down, across = (
        torch.linspace(1 / size - 1, 1 - 1 / size, size, device=x.device)[None, None]
        for size in x.shape[2:]
    )
    # What affine_grid computes, which is slow on a CPU.
    columns = maps[..., :1] * across + maps[..., 2:]
    grid = columns[:, :, None] + (maps[..., 1:2] * down)[..., None]
    grid = grid.permute(0, 2, 3, 1)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def augment(x: Tensor, kind: str) -> Tensor:
    """``x`` under ``none``, ``shift``, ``shift-flip`` or ``warp``."""
    if kind == "shift":
        return _shift(x, max(1, x.shape[-1] // 14))
    if kind == "shift-flip":
        flip = torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5
        return _shift(torch.where(flip, x.flip(3), x), max(1, x.shape[-1] // 8))
    return _warp(x) if kind == "warp" else x
