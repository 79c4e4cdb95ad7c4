"""BatchNorm that keeps its running statistics, and still trains well.

In eval mode a network loses the conditioning that its learning rate was chosen for, and
SGD diverges. So, as in batch renormalisation (Ioffe, 2017), a held layer has the output
of its running statistics, and the gradient of the batch's.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from .hooks import Hook
from .parameters import named_modules
from .types import Output

# The batch's gradient is blind to a channel's mean and spread, which held statistics do
# not take out. This share of the true gradient keeps them from drifting away.
_TRUE_SHARE = 0.1
_ONLY_INPUT = [True, False, False]  # not the gradients of a scale and a shift


def has_running_statistics(layer: nn.Module) -> bool:
    """Tell whether this is a BatchNorm, or the like, that keeps a running mean."""
    return isinstance(layer, _NormBase) and layer.track_running_stats


def layers_with_statistics(model: nn.Module) -> dict[str, Any]:
    """Find the model's layers that keep running statistics, by name."""
    layers = named_modules(model).items()
    return {name: layer for name, layer in layers if has_running_statistics(layer)}


class _BatchGradient(torch.autograd.Function):
    """The identity, with nearly the gradient of (x − μ) / σ · σ₀ + μ₀.

    μ and σ are the batch's statistics, and σ₀ and μ₀ are the same values as constants.
    Where the batch spreads wider than the held statistics, the gradient shrinks by that
    ratio, and so never outgrows that of a free layer.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, held_variance: Tensor, eps: float) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.eps = inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, held_variance = ctx.saved_tensors
        # In the type that the kernels compute in, they take inputs of any precision.
        held_variance = held_variance.to(torch.promote_types(x.dtype, torch.float32))
        held_std = held_variance.add(ctx.eps).sqrt_()
        with torch.no_grad():
            _, mean, inverse_std = torch.native_batch_norm(
                x, held_std, None, None, None, True, 0, ctx.eps
            )
        shrink = held_std.mul_(inverse_std).clamp_(max=1)
        scale = shrink.div(inverse_std).mul_(1 - _TRUE_SHARE)
        of_batch, _, _ = torch.ops.aten.native_batch_norm_backward(
            gradient,
            x,
            scale,
            None,
            None,
            mean,
            inverse_std,
            True,
            ctx.eps,
            _ONLY_INPUT,
        )
        by_channel = shrink.to(gradient).view(-1, *[1] * (x.ndim - 2))
        return of_batch.addcmul_(gradient, by_channel, value=_TRUE_SHARE), None, None


class _HeldCall:
    """Runs one layer in eval mode, for the length of each of its calls."""

    was_training = False

    def before(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.was_training, layer.training = layer.training, False
        if not (self.was_training and isinstance(layer, _BatchNorm) and inputs):
            return inputs
        x, *others = inputs
        has_spread = x.numel() > x.shape[1]
        if not (x.requires_grad and has_spread):
            return inputs
        return _BatchGradient.apply(x, layer.running_var, layer.eps), *others

    def after(self, layer: nn.Module, inputs: object, output: Output) -> None:
        layer.training = self.was_training


def hold_running_statistics(layers: Iterable[nn.Module]) -> ExitStack:
    """Keep the statistics of the normalisations among ``layers``, until closed."""
    hooks = ExitStack()
    for layer in filter(has_running_statistics, layers):
        call = _HeldCall()
        hooks.enter_context(layer.register_forward_pre_hook(Hook(call.before)))
        # Where two plugins hold a layer, the first to switch it is the last to restore.
        after = Hook(call.after)
        hooks.enter_context(
            layer.register_forward_hook(after, prepend=True, always_call=True)
        )
    return hooks
