import pytest
import torch
from torch import nn

from rwalk_avalanche import random_shift_flip, random_warp


@pytest.mark.parametrize("options, places", [(dict(pixels=1, flip=False), 9), ({}, 50)])
def test_shifts_move_each_image_on_its_own(options, places):
    x = torch.zeros(2000, 2, 16, 16)
    x[:, :, 8, 3] = 1
    moved = random_shift_flip(x, **options)
    assert (moved.sum((2, 3)) == 1).all() and len(moved.unique(dim=0)) == places


def test_warp_equals_torchs_affine_grid():
    x = torch.rand(3, 2, 6, 9)
    torch.manual_seed(1)
    maps = torch.empty(3, 2, 3).uniform_(-0.15, 0.15) + torch.eye(2, 3)
    grid = nn.functional.affine_grid(maps, x.shape, align_corners=False)
    torch.manual_seed(1)
    expected = nn.functional.grid_sample(
        x, grid, padding_mode="border", align_corners=False
    )
    torch.testing.assert_close(random_warp(x), expected)


@pytest.mark.parametrize("augment", [random_warp, random_shift_flip])
def test_flat_samples_are_refused(augment):
    with pytest.raises(ValueError, match=r"needs images .* got \(4, 9\)"):
        augment(torch.ones(4, 9))
