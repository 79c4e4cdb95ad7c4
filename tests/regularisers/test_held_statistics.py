"""BatchNorm that keeps its statistics: its output, its gradient, and SGD."""

from copy import deepcopy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.mobilenetv2 import InvertedResidual

from rwalk_avalanche import RWalk
from rwalk_avalanche._base.held_statistics import hold_running_statistics


def layer_and_batch():
    layer = nn.BatchNorm2d(3).double()
    for values in layer.weight, layer.bias, layer.running_mean:
        nn.init.normal_(values)
    layer.running_var.copy_(torch.tensor([0.1, 1, 10]))
    return layer, torch.randn(5, 3, 2, 2).double().requires_grad_()


def test_the_output_is_that_of_eval_mode_and_nothing_changes():
    layer, x = layer_and_batch()
    before = deepcopy(layer).eval()
    with hold_running_statistics([layer]):
        assert layer(x).equal(before(x)) and layer.training
    torch.testing.assert_close(layer.state_dict(), before.state_dict())


def test_the_gradient_is_that_of_renormalisation_with_a_share_of_the_true_one():
    (layer, x), axes = layer_and_batch(), (0, 2, 3)
    upstream, held_std = torch.randn_like(x), (layer.running_var + layer.eps).sqrt()
    with hold_running_statistics([layer]):
        (ours,) = torch.autograd.grad(layer(x), x, upstream)
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    std, held_std = (variance + layer.eps).sqrt(), held_std[:, None, None]
    r = (std / held_std).detach()
    mixed = 0.9 * (x - mean) / std * r + 0.1 * x / held_std
    output = layer.weight[:, None, None] * mixed / r.clamp(min=1)
    torch.testing.assert_close(ours, torch.autograd.grad(output, x, upstream)[0])


def test_a_layer_that_is_held_twice_stays_in_training_mode():
    layer, x = layer_and_batch()
    with hold_running_statistics([layer]), hold_running_statistics([layer]):
        layer(x)
        assert layer.training


def test_a_layer_in_eval_mode_keeps_its_true_gradient():
    layer, x = layer_and_batch()
    (expected,) = torch.autograd.grad(layer.eval()(x).square().sum(), x)
    with hold_running_statistics([layer]):
        (ours,) = torch.autograd.grad(layer(x).square().sum(), x)
    assert ours.equal(expected) and not layer.training


@pytest.mark.parametrize("fisher", ["online", "kronecker"])
def test_a_protected_mobilenet_learns_under_sgd_with_momentum(fisher):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, y = x[:896].float().view(-1, 1, 8, 8) / 16, y[:896]
    stem = nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU6()
    blocks = (InvertedResidual(16, 16, 1, 3) for _ in range(2))
    model = nn.Sequential(*stem, *blocks, nn.Flatten(), nn.Linear(256, 10))

    def fit(optimizer, images):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        for _ in range(4):
            for batch, labels in DataLoader(TensorDataset(images, y), 32, True):
                optimizer.zero_grad()
                F.cross_entropy(model(batch), labels).backward()
                optimizer.step()
            schedule.step()

    fit(torch.optim.SGD(model.parameters(), 0.05, 0.9), x)
    rwalk = RWalk(model, fisher=fisher, fisher_samples=10)
    rwalk.protect(old := TensorDataset(x, y), samples=100)
    with rwalk.task(optimizer := torch.optim.SGD(model.parameters(), 0.05, 0.9), old):
        fit(optimizer, x.mT)
    for images in x, x.mT:
        assert (model.eval()(images).argmax(1) == y).float().mean() > 0.6
