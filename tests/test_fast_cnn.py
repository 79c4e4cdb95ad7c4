"""The kernels behind the CIFAR-100 figures, against torch's layers in float64."""

import platform
import runpy
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn

from rwalk_avalanche.bench.models import build_model

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs AVX2")
SHAPE = 3, 32, 32


@pytest.fixture(scope="module")
def fast():
    return runpy.run_path(Path(__file__).parents[1] / "benchmarks" / "fast_cnn.py")


class DropoutByBits(nn.Dropout):
    def forward(self, x):
        if not self.training:
            return x
        last = x.permute(0, 2, 3, 1)
        kept = self.draw(x.numel())[:, None] >> torch.arange(8) & 1
        return (last * kept.view(last.shape) / (1 - self.p)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_outputs_and_gradients_are_torchs(fast, training, count, layout):
    torch.manual_seed(count)
    ours = fast["build_fast_model"]("cnn", SHAPE, 7).to(memory_format=layout)
    oracle = build_model("cnn", SHAPE, 7).double()
    oracle.load_state_dict(deepcopy(ours.state_dict()))
    for layer in oracle.features:
        if isinstance(layer, nn.Dropout):
            layer.__class__, layer.draw = DropoutByBits, fast["dropout_bits"]
    x, labels = torch.randn(count, *SHAPE), torch.randint(7, (count,))
    seen = []
    for model, images in (ours, x), (oracle, x.double()):
        torch.manual_seed(0)
        logits = model.train(training)(images)
        nn.functional.cross_entropy(logits, labels).backward()
        seen.append([logits, *(p.grad for p in model.parameters())])
    for value, expected in zip(*seen):
        assert (value - expected).norm() < 1e-4 * expected.norm()


def test_dropout_keeps_half_at_every_bit(fast):
    torch.manual_seed(0)
    bits = fast["dropout_bits"](64 * 10_000)[:, None] >> torch.arange(8) & 1
    assert (bits.view(-1, 64).double().mean(0) - 0.5).abs().max() < 0.02


def test_other_inputs_are_refused(fast):
    model = fast["build_fast_model"]("cnn", (3, 16, 16), 7)
    with pytest.raises(ValueError, match="32x32"):
        model(torch.zeros(1, 3, 16, 16))
    with pytest.raises(ValueError, match="bf16"), torch.autocast("cpu"):
        model(torch.zeros(1, *SHAPE))
