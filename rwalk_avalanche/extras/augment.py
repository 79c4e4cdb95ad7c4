"""Augmentation of whole batches of images, with a separate draw for each image."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from .._base.checks import check_count, check_number
from .._stored.pickles import public


def _check_images(images: Tensor) -> None:
    if getattr(images, "ndim", 0) != 4:
        found = tuple(images.shape) if isinstance(images, Tensor) else type(images)
        raise ValueError(
            f"augmenting needs images of shape (batch, channels, height, width), got "
            f"{found}"
        )


@public
def random_shift_flip(
    images: Tensor, pixels: int | None = None, *, flip: bool = True
) -> Tensor:
    """Mirror half of the images, and shift each, repeating its edge.

    :param images: of shape (batch, channels, height, width).
    :param pixels: the largest shift along each axis, by default an eighth of the width.
    :param flip: whether to mirror.

    Example::

        plugin = InMemoryPlugin(augment=random_shift_flip)
        assert random_shift_flip(torch.rand(8, 3, 32, 32)).shape == (8, 3, 32, 32)
    """
    _check_images(images)
    count, _, height, width = images.shape
    pixels = max(1, width // 8) if pixels is None else check_count("pixels", pixels)
    if flip:
        mirrored = torch.rand(count, 1, 1, 1, device=images.device) < 0.5
        images = torch.where(mirrored, images.flip(3), images)
    padded = F.pad(images, [pixels] * 4, mode="replicate")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    down, right = torch.randint(2 * pixels + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, down, right]


@public
def random_warp(images: Tensor, strength: float = 0.15) -> Tensor:
    """Put each image through a random affine map, repeating its edge.

    :param images: floats of shape (batch, channels, height, width).
    :param strength: how far each of the map's six entries may be from the identity's.

    Example::

        plugin = InMemoryPlugin(augment=random_warp)
        assert random_warp(torch.rand(8, 1, 28, 28)).shape == (8, 1, 28, 28)
    """
    _check_images(images)
    strength, device = check_number("strength", strength), images.device
    noise = torch.empty(len(images), 2, 3, device=device).uniform_(-strength, strength)
    maps = noise + torch.eye(2, 3, device=device)
    down, across = (
        torch.linspace(1 / size - 1, 1 - 1 / size, size, device=device)[None, None]
        for size in images.shape[2:]
    )
    # What affine_grid computes, which is slow on a CPU.
    columns = maps[..., :1] * across + maps[..., 2:]
    grid = columns[:, :, None] + (maps[..., 1:2] * down)[..., None]
    grid = grid.permute(0, 2, 3, 1).to(images.dtype)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
