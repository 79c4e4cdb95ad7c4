"""Refusals of a model on which a penalty would silently do nothing, or do harm."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedParameter

from .flat_buffers import grew, leading
from .parameters import as_real, named_parameters
from .penalty import Penalty


def _starts_with(parameter: Tensor, anchor: Tensor) -> bool:
    return torch.equal(leading(parameter.detach(), anchor).to(anchor), anchor)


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
    model: nn.Module,
    saved: Mapping[str, Sequence[int]],
    anchor: Mapping[str, Tensor],
    may_grow: Container[int],
) -> None:
    """Refuse a model that is not the one of a loaded state, or that one grown.

    A head or a vocabulary gains rows. A parameter that has grown in another way must
    still begin with the values that it had.

    :param may_grow: the ``id`` of each parameter that may have grown in any way.
    """
    weights, changed, fits = named_parameters(model), [], True
    for name, shape in saved.items():
        parameter = weights.get(name)
        if parameter is None:
            changed.append((name, "has no such parameter"))
            fits = False
        elif not isinstance(parameter, UninitializedParameter):
            real = as_real({name: parameter})[name]
            if list(real.shape) != list(shape):
                changed.append((name, f"has it in shape {list(real.shape)}"))
                fits &= grew(shape, real.shape) and (
                    list(real.shape[1:]) == list(shape[1:])
                    or id(parameter) in may_grow
                    or (name in anchor and _starts_with(real, anchor[name]))
                )
    if not fits:
        name, found = next((c for c in changed if c[0] not in weights), changed[0])
        raise ValueError(
            f"the loaded state is from another model: it has {name!r} in shape "
            f"{list(saved[name])}, and this model {found}"
        )


def check_protected(model: nn.Module, protected: Sequence[str]) -> None:
    """Refuse a model in which the protected weights are gone, or bypassed."""
    weights = named_parameters(model)
    remedy = "Call protect on a new regulariser, once the model has its final layers."
    if lost := [name for name in protected if name not in weights]:
        raise ValueError(
            f"protect holds {lost[0]!r}, which the model no longer has, as after "
            f"wrapping it or adding adapters. {remedy}"
        )
    training = [name for name, parameter in weights.items() if parameter.requires_grad]
    if training and not {*training} & {*protected}:
        raise ValueError(
            f"protect holds none of the weights that train, such as {training[0]!r}, "
            f"as after adding an adapter. {remedy}"
        )


def check_anchor(model: nn.Module, penalty: Penalty) -> None:
    """Refuse a model in which a held weight has been given another name."""
    weights = named_parameters(model)
    anchors = penalty.anchor
    if anchors.keys() <= weights.keys():
        return
    held = penalty.held_names(model)
    for name in filter(anchors.__contains__, held):
        anchor = anchors[name]
        if name in weights or anchor.ndim < 2 or not anchor.any():
            continue  # a vector has too few values to tell by
        for other in weights.keys() - {*held}:
            same_shape = weights[other].shape == anchor.shape
            if same_shape and _starts_with(weights[other], anchor):
                raise ValueError(
                    f"the penalty holds {name!r}, which is now called {other!r}, as "
                    f"after wrapping the model or adding adapters. Give the model its "
                    f"final layers before its first task, or start a new regulariser "
                    f"and call protect."
                )
