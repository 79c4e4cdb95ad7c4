"""rwalk-bench with faster kernels for the paper's CNN on 32x32 colour images.

For x86 CPUs without bf16; it needs gcc. The network and its precision stay the same.
Rounding and the dropout masks of a seed differ, as they do between a CPU and a GPU.
It uses one core. For more, start it several times on different rows.
"""

import ctypes
import subprocess
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from torch.nn import functional as F

from rwalk_avalanche.bench import methods
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.bench.models import build_model

_G = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_G = torch.tensor(_G, dtype=torch.float64) / 24
_TO_PLANES = torch.kron(_G, _G).float()  # G w G', for a flattened w


@lru_cache
def _library():
    with TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/fast_cnn.so"
        flags = ["-O2", "-march=native", "-fno-strict-aliasing", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", built], check=True)
        return ctypes.CDLL(built)


def _call(name, *tensors):
    dense = [t if t is None else t.contiguous() for t in tensors]
    pointers = [t if t is None else ctypes.c_void_p(t.data_ptr()) for t in dense]
    getattr(_library(), name)(len(dense[0]), *pointers)


def _planes(weight):
    return _TO_PLANES @ weight.permute(2, 3, 1, 0).reshape(9, -1)


def dropout_bits(count):
    """Random bytes, with a bit for each of ``count`` outputs."""
    words = torch.empty(count // 64, dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8)


def _pooled_output(ctx, shape, dropout):
    """The dropout mask, and room for the output and for pooling's choices."""
    y, ctx.scale = torch.empty(shape), 2 if dropout else 1
    kept = dropout_bits(y.numel()) if dropout else None
    return kept, y, torch.empty_like(y, dtype=torch.int32)


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, first, weight, bias, dropout):
        h = x.new_empty(len(x), 32, 32, 32)
        kept, y, winner = _pooled_output(ctx, (len(x), 16, 16, 32), dropout)
        _call("forward_stem", x, first, h, _planes(weight), bias, kept, y, winner)
        ctx.save_for_backward(x, h, weight.permute(0, 2, 3, 1) * ctx.scale, y, winner)
        return y

    @staticmethod
    def backward(ctx, dy):
        dfirst, dw, db = map(dy.new_zeros, [(28, 32), (32, 3, 3, 32), 32])
        _call("backward_stem", *ctx.saved_tensors, dy, dfirst, dw, db)
        return None, dfirst, dw.permute(0, 3, 1, 2) * ctx.scale, db * ctx.scale, None


class _Third(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        y = x.new_empty(len(x), 16, 16, 64)
        _call("forward_third", x, _planes(weight), bias, y)
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, y = ctx.saved_tensors
        ut = _planes(weight.transpose(0, 1))
        dx, du, db = torch.empty_like(x), torch.zeros_like(ut), x.new_zeros(64)
        _call("backward_third", x, ut, y, dy, dx, du, db)
        return dx, (_TO_PLANES.T @ du).view(3, 3, 32, 64).permute(3, 2, 0, 1), db


class _Fourth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, dropout):
        kept, y, winner = _pooled_output(ctx, (len(x), 8, 8, 64), dropout)
        _call("forward_fourth", x, _planes(weight), bias, kept, y, winner)
        ctx.save_for_backward(x, weight.permute(0, 2, 3, 1) * ctx.scale, y, winner)
        return y

    @staticmethod
    def backward(ctx, dy):
        dx = dy.new_empty(len(dy), 16, 16, 64)
        dw, db = dy.new_zeros(64, 3, 3, 64), dy.new_zeros(64)
        _call("backward_fourth", *ctx.saved_tensors, dy, dx, dw, db)
        return dx, dw.permute(0, 3, 1, 2) * ctx.scale, db * ctx.scale, None


class _Features(nn.Sequential):
    """The layers of the paper's CNN, computed by fast_cnn.c."""

    def forward(self, x):
        if (x.shape[1:], x.dtype, x.device.type) != ((3, 32, 32), torch.float32, "cpu"):
            raise ValueError("fast_cnn.py needs 32x32 colour images on a CPU")
        if torch.is_autocast_enabled("cpu"):
            raise ValueError("fast_cnn.py cannot run with --bf16")
        first, second, third, fourth = (m for m in self if isinstance(m, nn.Conv2d))
        weights = first.weight.permute(2, 3, 1, 0).reshape(27, 32)
        x = F.pad(x.permute(0, 2, 3, 1), [0, 0, 1, 1, 1, 1])
        weights = torch.cat([weights, first.bias[None]])
        x = _Stem.apply(x, weights, second.weight, second.bias, self.training)
        x = _Third.apply(x, third.weight, third.bias)
        x = _Fourth.apply(x, fourth.weight, fourth.bias, self.training)
        return x.permute(0, 3, 1, 2).flatten(1)


def build_fast_model(name, shape, classes):
    network = build_model(name, shape, classes)
    if name == "cnn":
        network.features = _Features(*network.features)
    return network


def install():
    """Use the kernels for each CNN that the runner builds in this process."""
    torch.set_num_threads(1)
    methods.build_model = build_fast_model


if __name__ == "__main__":
    install()
    raise SystemExit(main())
