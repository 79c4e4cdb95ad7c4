"""A model's parameters, under names that do not depend on how it is wrapped."""

from __future__ import annotations

import sys
from collections.abc import Container, Mapping
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import UninitializedParameter

# For each object that solves a head, the model and the name of that layer.
_solved_heads: WeakKeyDictionary[Any, tuple[ref[nn.Module], str]] = WeakKeyDictionary()


def mark_as_solved(solver: object, model: nn.Module, layer_name: str) -> None:
    """Say that ``solver``, for as long as it lives, writes this layer's weights."""
    _solved_heads[solver] = ref(model), layer_name


def solved_names(model: nn.Module) -> set[str]:
    """Name the parameters that are solved after each task, and so are never held."""
    marked = [(owner(), name) for owner, name in _solved_heads.values()]
    layers = [
        named_modules(owner).get(name) for owner, name in marked if owner is not None
    ]
    solved = {id(p) for layer in layers if layer for p in layer.parameters()}
    if not solved:
        return set()
    return {name for name, p in named_parameters(model).items() if id(p) in solved}


def loaded_classes(module: str, *names: str) -> tuple[Any, ...]:
    """Get a library's classes. If nobody has imported it, no model has its layers."""
    found = sys.modules.get(module)
    return tuple(getattr(found, name) for name in names) if found else ()


def _wrappers(model: Any) -> list[nn.Module]:
    """List ``model`` and what DDP or ``torch.compile`` wrap in it, outermost first."""
    if "_orig_mod" in model._modules:
        return [model, *_wrappers(model._orig_mod)]
    if isinstance(model, (DistributedDataParallel, DataParallel)):
        return [model, *_wrappers(model.module)]
    return [model]


def unwrap(model: nn.Module) -> nn.Module:
    """Give the user's own module inside DDP and ``torch.compile``."""
    return _wrappers(model)[-1]


def ddp_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    """Find the ``DistributedDataParallel`` around the user's module, if any."""
    for wrapper in _wrappers(model):
        if isinstance(wrapper, DistributedDataParallel):
            return wrapper
    return None


def plain_name(name: str) -> str:
    """Remove the parts that compiled submodules add to a name."""
    return name.replace("_orig_mod.", "")


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Give all parameters, the frozen ones too, by their plain names."""
    return {plain_name(name): p for name, p in unwrap(model).named_parameters()}


def tracked(model: nn.Module, known: Container[str] = ()) -> dict[str, nn.Parameter]:
    """Give the parameters that can train now, or are ``known`` from earlier."""
    return {
        name: parameter
        for name, parameter in named_parameters(model).items()
        if (parameter.requires_grad or name in known)
        and not isinstance(parameter, UninitializedParameter)
    }


def real_view(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of reals. A real one stays as it is."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def in_single_or_more(tensor: Tensor) -> Tensor:
    """Convert half precision to single, in which sums of squares do not underflow."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_real(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Take the :func:`real_view` of each tensor."""
    return {name: real_view(tensor) for name, tensor in tensors.items()}


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Give the model's layers, by their plain names."""
    return {plain_name(name): layer for name, layer in unwrap(model).named_modules()}


def find_layer(model: nn.Module, name: str) -> nn.Module:
    """Find the submodule of this name, or raise an error that lists the names."""
    layers = named_modules(model)
    if name not in layers:
        known = ", ".join(filter(None, layers))
        raise ValueError(f"the model has no layer {name!r}; it has {known}")
    return layers[name]
