"""A model's parameters, under names that do not depend on how it is wrapped."""

from __future__ import annotations

import warnings
from typing import Any, Container, Mapping, Sequence

import torch
from avalanche.distributed import DistributedHelper
from avalanche.models import DynamicModule, MultiTaskModule
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import UninitializedParameter

from .buffers import grew


def _wrappers(model: Any) -> list[nn.Module]:
    """``model`` and what DDP or ``torch.compile`` wrapped in it, outermost first."""
    if "_orig_mod" in model._modules:
        return [model, *_wrappers(model._orig_mod)]
    if isinstance(model, (DistributedDataParallel, DataParallel)):
        return [model, *_wrappers(model.module)]
    return [model]


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own module inside DDP and ``torch.compile``."""
    return _wrappers(model)[-1]


def is_multi_task(model: nn.Module) -> bool:
    """Whether the model takes task labels and has a head for each."""
    return isinstance(unwrap(model), MultiTaskModule)


def plain_name(name: str) -> str:
    """``name`` without the parts that compiled submodules add."""
    return name.replace("_orig_mod.", "")


def tracked(model: nn.Module, known: Container[str]) -> dict[str, nn.Parameter]:
    """The parameters that can train now, or are ``known`` from earlier."""
    named = ((plain_name(name), p) for name, p in unwrap(model).named_parameters())
    return {
        name: p
        for name, p in named
        if (p.requires_grad or name in known)
        and not isinstance(p, UninitializedParameter)
    }


def as_real(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors, complex ones viewed as pairs of reals."""
    return {
        name: torch.view_as_real(t) if t.is_complex() else t
        for name, t in tensors.items()
    }


def check_parallelism(model: nn.Module) -> None:
    """Refuse sharded models, and warn of ranks that do not share their gradients."""
    for part in (*model.modules(), *model.parameters()):
        for cls in type(part).__mro__:
            if cls.__name__ in ("FullyShardedDataParallel", "FSDPModule", "DTensor"):
                raise ValueError(
                    f"sharded models are not supported, and this one has a "
                    f"{cls.__name__}: use DistributedDataParallel"
                )
    shared = any(isinstance(m, DistributedDataParallel) for m in _wrappers(model))
    if DistributedHelper.world_size > 1 and not shared:
        warnings.warn(
            "the model is not wrapped in DistributedDataParallel, so each rank gets "
            "its own weights and importances",
            stacklevel=2,
        )


def check_shapes(model: nn.Module, saved: Mapping[str, Sequence[int]]) -> None:
    """Refuse a model that lacks a saved parameter, or has it in another shape.

    Only the parameters of Avalanche's dynamic modules may have grown.
    """
    everything = {plain_name(n): p for n, p in unwrap(model).named_parameters()}
    growing = {
        id(p)
        for module in model.modules()
        if isinstance(module, DynamicModule) and not isinstance(module, MultiTaskModule)
        for p in module.parameters()
    }
    for name, shape in saved.items():
        p = everything.get(name)
        if p is None:
            found = "has no such parameter"
        elif isinstance(p, UninitializedParameter):
            continue
        else:
            actual = list(as_real({name: p})[name].shape)
            if actual == list(shape) or (id(p) in growing and grew(shape, actual)):
                continue
            found = f"has it in shape {actual}"
        raise ValueError(
            f"the loaded state is from another model: it has {name!r} in shape "
            f"{list(shape)}, and this model {found}"
        )
