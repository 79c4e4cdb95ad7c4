"""Which weight is which, after a model's head has been replaced between tasks.

When a task starts, each weight should be at the anchor that the last one left. One that
has nothing in common with its anchor is a new weight under an old name. A head that
grows may also have moved its rows to another parameter.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn

from .._base.parameters import as_real, named_parameters
from ..curvature.layers import layers_of
from .penalties.flat_buffers import Move, grew, leading

# Training and noise leave a weight at a smaller angle to its anchor. A new one is at
# about a right angle.
_LEAST_COSINE = 0.5


def moved_rows(
    model: nn.Module, anchors: Mapping[str, Tensor], may_grow: Container[int]
) -> list[Move]:
    """Find the anchors whose rows stand, unchanged, in another matrix.

    :param may_grow: the ``id`` of each parameter that can have taken rows over.
    """
    weights = named_parameters(model)
    targets = {n: p for n, p in weights.items() if id(p) in may_grow and p.ndim == 2}
    if not targets:
        return []
    moves = []
    for source, anchor in anchors.items():
        if anchor.ndim != 2 or not anchor.any():
            continue
        rows = anchor[: int(anchor.any(1).nonzero().max()) + 1]  # without padding
        if source in weights and _start_of(rows, weights[source]) == 0:
            continue
        for target, weight in targets.items():
            if target != source and (start := _start_of(rows, weight)) is not None:
                moves.append(Move(source, target, start, len(rows)))
                break
    return moves


def _start_of(rows: Tensor, weight: Tensor) -> int | None:
    """Find the row of ``weight`` at which these ``rows`` begin."""
    if weight.shape[1:] != rows.shape[1:]:
        return None
    weight = weight.detach().to(rows)
    for start in (weight == rows[0]).all(1).nonzero().flatten().tolist():
        if weight[start : start + len(rows)].equal(rows):
            return start
    return None


def replaced_weights(model: nn.Module, anchors: Mapping[str, Tensor]) -> list[str]:
    """Name the new matrices that stand under old names, and their biases.

    :raises ValueError: if one is an adapter, whose predecessor is lost to the penalty.
    """
    weights = as_real(named_parameters(model))
    matrices = [name for name, weight in weights.items() if weight.ndim > 1]
    # Their anchors have the adapters' changes too.
    layers = layers_of(model).values()
    under_lora = {id(layer.stored[0]) for layer in layers if layer.lora is not None}
    compared = [
        name
        for name in matrices
        if name in anchors
        and id(weights[name]) not in under_lora
        and grew(anchors[name].shape, weights[name].shape)
        and anchors[name].any()
    ]
    replaced = [n for n in compared if _is_unrelated(weights[n], anchors[n])]
    if any(not weights[name].requires_grad for name in matrices):
        _refuse_adapters(model, replaced, matrices)
    elif replaced == compared and len(compared) > 1:
        return []  # a whole other model, which the penalty pulls to the old one
    biases = (name.replace("weight", "bias") for name in replaced)
    return list(dict.fromkeys([*replaced, *filter(weights.__contains__, biases)]))


def _is_unrelated(weight: Tensor, anchor: Tensor) -> bool:
    old_part = leading(weight.detach(), anchor).to(anchor)
    if old_part.equal(anchor):
        return False
    old_part = torch.where(anchor == 0, 0, old_part)  # a grown anchor has zeros
    product = (old_part * anchor).sum()
    return bool(product <= _LEAST_COSINE * old_part.norm() * anchor.norm())


def _refuse_adapters(
    model: nn.Module, replaced: list[str], matrices: list[str]
) -> None:
    """Refuse new weights that sit beside or below frozen ones, as no head does."""
    weights = named_parameters(model)
    frozen = [name for name in matrices if not weights[name].requires_grad]
    for name in replaced:
        is_below = matrices.index(name) < matrices.index(frozen[-1])
        is_lora = "lora_" in name
        if weights[name].requires_grad and (is_below or is_lora):
            raise ValueError(
                f"{name!r} has been replaced or re-initialised among frozen weights, "
                f"and the penalty would pull it to the old adapter. Give the new one "
                f"another name, or start a new regulariser and call protect."
            )
