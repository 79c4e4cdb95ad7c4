"""A model's weights as matrices: each with its bias, and with any LoRA adapters."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedParameter

from .._base.parameters import (
    in_single_or_more,
    loaded_classes,
    named_modules,
    real_view,
)

_PEFT_PREFIX = "base_model.model."  # get_peft_model adds it, and a merge takes it away


class Adapter(NamedTuple):
    """LoRA's change of a weight, scaling·up·down."""

    up: Tensor
    down: Tensor
    scaling: float


@dataclass
class Layer:
    """A weight with two or more axes, and what else makes up its matrix W.

    :ivar stored: the weight as the model has it, and then the bias if there is one.
    :ivar is_transposed: whether the model has the outputs on the weight's last axis.
    :ivar lora: peft's module that adds adapters to the weight, if there is one.
    """

    stored: list[nn.Parameter]
    is_transposed: bool
    lora: Any = None

    @property
    def weight(self) -> Tensor:
        """View the weight as real numbers, with the outputs on axis 0."""
        return self.oriented(self.stored[0])

    @property
    def bias(self) -> Tensor | None:
        return self.stored[1] if len(self.stored) > 1 else None

    @property
    def parameters(self) -> list[nn.Parameter]:
        """List all the parameters that W depends on."""
        return self.stored if self.lora is None else list(self.lora.parameters())

    @property
    def shape(self) -> tuple[int, int]:
        """Give the shape of W, whose first column is the bias, if there is one."""
        return len(self.weight), self.weight[0].numel() + (self.bias is not None)

    def oriented(self, weight: Tensor) -> Tensor:
        """View values that are like the stored weight as :attr:`weight` does."""
        return weight.T if self.is_transposed else real_view(weight)

    def adapters(self) -> list[Adapter]:
        """List the adapters that the forward pass adds now."""
        lora = self.lora
        if lora is None or lora.disable_adapters or lora.merged:
            return []
        return [
            Adapter(lora.lora_B[n].weight, lora.lora_A[n].weight, lora.scaling[n])
            for n in lora.active_adapters
            if n in lora.lora_A
        ]

    def as_matrix(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Copy values that have the shapes of the stored parameters into one matrix."""
        columns = [] if bias is None else [bias[:, None]]
        matrix = torch.cat([*columns, self.oriented(weight).flatten(1)], 1)
        return in_single_or_more(matrix)

    def matrix(self) -> Tensor:
        """Compute W, with the adapters' changes."""
        matrix = self.as_matrix(*self.stored)
        for up, down, scaling in self.adapters():
            up, down = up.flatten(1).to(matrix), down.flatten(1).to(matrix)
            matrix[:, -down.shape[1] :].addmm_(up, down, alpha=scaling)
        return matrix


def layers_of(model: nn.Module, known: Container[str] = ()) -> dict[str, Layer]:
    """Find the layers that can train, or are ``known``. A tied weight is in one layer.

    A layer has its module's name if the weight is called ``weight``, and otherwise the
    weight's name. LoRA does not change these names.
    """
    layers, taken = {}, set[int]()
    for path, module in named_modules(model).items():
        prefix = path.replace(_PEFT_PREFIX, "", 1).removesuffix("._orig_mod")
        for weight_name, layer in _layers_in(module):
            name = prefix
            if weight_name != "weight":
                name = f"{prefix}.{weight_name}".removeprefix(".")
            bias_ids = {id(layer.bias)}
            can_train = any(
                p.requires_grad for p in layer.parameters if id(p) not in bias_ids
            )
            if id(layer.stored[0]) not in taken and (can_train or name in known):
                layers[name] = layer
                taken.update(map(id, layer.parameters))
    return layers


def _layers_in(module: Any) -> Iterator[tuple[str, Layer]]:
    """Pair each of a module's weights with the bias of its name, as torch does."""
    lora = module if _is_plain_lora(module) else None
    base = module if lora is None else module.base_layer
    is_transposed = isinstance(
        base, loaded_classes("transformers.pytorch_utils", "Conv1D")
    )
    parameters = {
        name: parameter
        for name, parameter in base.named_parameters(recurse=False)
        if not isinstance(parameter, UninitializedParameter) and parameter.numel()
    }
    for name, weight in parameters.items():
        if weight.ndim < 2:
            continue
        layer = Layer([weight], is_transposed, lora)
        bias = parameters.get(name.replace("weight", "bias"))
        if bias is not None and real_view(bias).shape == layer.weight.shape[:1]:
            layer.stored.append(bias)
        yield name, layer


def _is_plain_lora(module: Any) -> bool:
    """Tell whether the module computes as its base would with the weight W₀ + B·C."""
    loras = loaded_classes(
        "peft.tuners.lora.layer", "Linear", "Conv1d", "Conv2d", "Conv3d"
    )
    if not _runs_as(module, loras):
        return False
    base = module.base_layer
    bases = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
    return (
        not module.lora_variant
        and not any(module.lora_bias.values())
        and _runs_as(
            base, bases + loaded_classes("transformers.pytorch_utils", "Conv1D")
        )
        and getattr(base, "groups", 1) == 1
        and isinstance(base.weight, nn.Parameter)
    )


def _runs_as(module: nn.Module, classes: tuple[Any, ...]) -> bool:
    kinds = (kind for kind in classes if isinstance(module, kind))
    return any(type(module).forward is kind.forward for kind in kinds)
