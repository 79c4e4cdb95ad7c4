"""A model's parameters, under names that do not depend on how it is wrapped."""

from __future__ import annotations

from typing import Any, Container, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import UninitializedParameter

from .flat_buffers import grew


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


def ddp_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    """The ``DistributedDataParallel`` around the user's module, if there is one."""
    for wrapper in _wrappers(model):
        if isinstance(wrapper, DistributedDataParallel):
            return wrapper
    return None


def plain_name(name: str) -> str:
    """``name`` without the parts that compiled submodules add."""
    return name.replace("_orig_mod.", "")


def tracked(model: nn.Module, known: Container[str] = ()) -> dict[str, nn.Parameter]:
    """The parameters that can train now, or are ``known`` from earlier."""
    named = ((plain_name(name), p) for name, p in unwrap(model).named_parameters())
    return {
        name: parameter
        for name, parameter in named
        if (parameter.requires_grad or name in known)
        and not isinstance(parameter, UninitializedParameter)
    }


def as_real(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors, complex ones viewed as pairs of reals."""
    return {
        name: torch.view_as_real(tensor) if tensor.is_complex() else tensor
        for name, tensor in tensors.items()
    }


@torch.no_grad()
def weights_fingerprint(model: nn.Module) -> bytes:
    """A few bytes that are the same only while the trainable weights are."""
    weights = as_real(tracked(model)).values()
    measures = torch.sum, torch.linalg.vector_norm
    summaries = [measure(w.float()) for w in weights for measure in measures]
    return torch.stack(summaries).cpu().numpy().tobytes() if summaries else b""


def refuse_sharded(model: nn.Module) -> None:
    """Raise for a model of which each rank holds only a part."""
    for part in (*model.modules(), *model.parameters()):
        for cls in type(part).__mro__:
            if cls.__name__ in ("FullyShardedDataParallel", "FSDPModule", "DTensor"):
                raise ValueError(
                    f"sharded models are not supported, and this one has a "
                    f"{cls.__name__}: use DistributedDataParallel"
                )


def check_shapes(
    model: nn.Module, saved: Mapping[str, Sequence[int]], may_grow: Container[int]
) -> None:
    """Refuse a model that lacks a saved parameter, or has it in another shape.

    :param may_grow: the ``id`` of each parameter that may be larger than it was.
    """
    everything = {plain_name(n): p for n, p in unwrap(model).named_parameters()}
    for name, shape in saved.items():
        parameter = everything.get(name)
        if parameter is None:
            found = "has no such parameter"
        elif isinstance(parameter, UninitializedParameter):
            continue
        else:
            actual = list(as_real({name: parameter})[name].shape)
            has_grown = id(parameter) in may_grow and grew(shape, actual)
            if actual == list(shape) or has_grown:
                continue
            found = f"has it in shape {actual}"
        raise ValueError(
            f"the loaded state is from another model: it has {name!r} in shape "
            f"{list(shape)}, and this model {found}"
        )
