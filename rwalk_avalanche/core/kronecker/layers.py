"""Which layers are factored, and how each is a matrix that acts on rows of inputs.

They are torch's ``Linear`` and ``Conv1d`` to ``Conv3d`` with one group, transformers'
``Conv1D``, and peft's plain LoRA around any of those. A subclass counts if it has the
same ``forward``. The weight must be a real parameter, and not computed from others.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parameter import UninitializedParameter

from ..parameters import named_modules

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_PEFT_PREFIX = "base_model.model."  # get_peft_model adds it, and a merge takes it away
_MOST_PATCHES = 128  # of one image, for A


class Adapter(NamedTuple):
    """LoRA's change of a weight, scaling·up·down."""

    up: Tensor
    down: Tensor
    scaling: float


def _classes(module: str, *names: str) -> tuple[Any, ...]:
    """A library that nobody has imported has no layers in the model."""
    found = sys.modules.get(module)
    return tuple(getattr(found, name) for name in names) if found else ()


def _runs_as(module: nn.Module, classes: tuple[Any, ...]) -> bool:
    kinds = (own for own in classes if isinstance(module, own))
    return any(type(module).forward is own.forward for own in kinds)


@dataclass
class Layer:
    """A module that is called, and the ``base`` that has its weight and bias.

    They are the same, except under LoRA.
    """

    module: Any
    base: Any
    is_transposed: bool

    @property
    def has_adapters(self) -> bool:
        return self.module is not self.base

    @property
    def weight(self) -> Tensor:
        """The base's, with the outputs on axis 0."""
        return self.oriented(self.base.weight)

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    @property
    def shape(self) -> tuple[int, int]:
        """Of the matrix, whose first column is the bias, if there is one."""
        return len(self.weight), self.weight[0].numel() + (self.bias is not None)

    def oriented(self, weight: Tensor) -> Tensor:
        return weight.T if self.is_transposed else weight

    def adapters(self) -> list[Adapter]:
        """Those that the forward pass adds now."""
        lora = self.module
        if not self.has_adapters or lora.disable_adapters or lora.merged:
            return []
        return [
            Adapter(lora.lora_B[n].weight, lora.lora_A[n].weight, lora.scaling[n])
            for n in lora.active_adapters
            if n in lora.lora_A
        ]

    def as_matrix(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A copy of values that have the shapes of the base's parameters."""
        columns = [] if bias is None else [bias[:, None]]
        matrix = torch.cat([*columns, self.oriented(weight).flatten(1)], 1)
        return matrix.to(torch.promote_types(matrix.dtype, torch.float32))

    def matrix(self) -> Tensor:
        """W, with the adapters' changes."""
        matrix = self.as_matrix(self.base.weight, self.bias)
        for up, down, scaling in self.adapters():
            up, down = up.flatten(1).to(matrix), down.flatten(1).to(matrix)
            matrix[:, -down.shape[1] :].addmm_(up, down, alpha=scaling)
        return matrix

    def rows(self, inputs: Tensor, deltas: Tensor) -> tuple[Tensor, float, Tensor]:
        """From one call: rows a, how many positions each stands for, and rows δ."""
        if isinstance(self.base, _CONVOLUTIONS):
            if inputs.ndim < self.weight.ndim:  # a call without a batch axis
                inputs, deltas = inputs[None], deltas[None]
            rows = _patches(self.base, inputs)
            deltas = deltas.movedim(1, -1).flatten(0, -2)
        else:
            rows, deltas = (own.reshape(-1, own.shape[-1]) for own in (inputs, deltas))
            counts = deltas.ne(0).any(1)  # padding does not reach the loss
            rows, deltas = rows[counts], deltas[counts]
        if self.bias is not None:
            rows = F.pad(rows, (1, 0), value=1)
        return rows, len(deltas) / max(1, len(rows)), deltas


def _patches(convolution: Any, inputs: Tensor) -> Tensor:
    """What the kernel sees at each position, or at random ones of a large image."""
    mode = convolution.padding_mode.replace("zeros", "constant")
    windows = F.pad(inputs, convolution._reversed_padding_repeated_twice, mode)
    axes = zip(convolution.kernel_size, convolution.stride, convolution.dilation)
    for axis, (size, stride, dilation) in enumerate(axes, 2):
        windows = windows.unfold(axis, (size - 1) * dilation + 1, stride)
        windows = windows[..., ::dilation]
    windows = windows.movedim(1, inputs.ndim - 1)  # image, position, channel, kernel
    grid = windows.shape[: inputs.ndim - 1]
    chosen = torch.randperm(grid.numel())[: _MOST_PATCHES * len(inputs)].sort().values
    return windows[torch.unravel_index(chosen.to(inputs.device), grid)].flatten(1)


def _as_layer(module: Any) -> Layer | None:
    loras = _classes("peft.tuners.lora.layer", "Linear", "Conv1d", "Conv2d", "Conv3d")
    base = module
    if _runs_as(module, loras):
        if module.lora_variant or any(module.lora_bias.values()):
            return None
        base = module.base_layer
    is_transposed = _runs_as(base, _classes("transformers.pytorch_utils", "Conv1D"))
    is_convolution = _runs_as(base, _CONVOLUTIONS) and base.groups == 1
    if not (is_transposed or is_convolution or _runs_as(base, (nn.Linear,))):
        return None
    own = dict(base.named_parameters(recurse=False))
    weight = own.get("weight")
    if weight is None or isinstance(weight, UninitializedParameter):
        return None
    if own.get("bias") is not base.bias or not weight.is_floating_point():
        return None
    return Layer(module, base, is_transposed) if weight.numel() else None


def layers_of(model: nn.Module) -> dict[str, Layer]:
    """The layers that can be factored, under names that LoRA does not change."""
    modules = named_modules(model)
    tuners = _classes("peft.tuners.tuners_utils", "BaseTunerLayer")
    inside_tuners = {
        id(part)
        for module in modules.values()
        if isinstance(module, tuners)
        for child in module.children()
        for part in child.modules()
    }
    return {
        name.replace(_PEFT_PREFIX, "", 1).removesuffix("._orig_mod"): layer
        for name, module in modules.items()
        if id(module) not in inside_tuners and (layer := _as_layer(module))
    }
