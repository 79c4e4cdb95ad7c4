"""The classes of samples: reading them from targets, and tables by class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .types import Criterion, Output, Targets

TaskClass = tuple[int, int]  # a task label, or a head, and a class label
Heads = Tensor | int  # of each sample, or one for all

_REGRESSION_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


class NoClassesError(ValueError):
    """The targets do not give each sample exactly one class."""


def class_labels(
    targets: Targets, criterion: Criterion | None, any_whole_number: bool = True
) -> Tensor:
    """Give an int64 label a sample, from labels, a column of them, or probabilities.

    :param any_whole_number: whether floats other than 0 and 1 may be labels.
    """
    if not isinstance(targets, Tensor):
        raise NoClassesError(f"the targets are a {type(targets).__name__}, not labels")
    if targets.ndim == 1 or targets.shape[1:] == (1,):
        labels = targets.flatten().long()
        if not targets.is_floating_point():
            return labels
        whole = torch.equal(labels.to(targets), targets.flatten())
        whole = whole and (any_whole_number or torch.equal(labels, labels.clamp(0, 1)))
        if whole and not isinstance(criterion, _REGRESSION_LOSSES):
            return labels
        raise NoClassesError("the targets are real numbers, as in regression")
    if targets.ndim == 2:
        if (targets >= 0).all() and ((targets.sum(1) - 1).abs() < 0.01).all():
            return targets.float().argmax(1)
        raise NoClassesError("the targets have several labels or values a sample")
    raise NoClassesError("the targets have a label for each pixel, or other part")


def group_indices(keys: Sequence[Any]) -> dict[Any, list[int]]:
    """List the positions of each distinct key, by sorted key."""
    groups: dict[Any, list[int]] = {key: [] for key in sorted(set(keys))}
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups


def class_table(
    values: Mapping[TaskClass, Any], fill: object, logits: Tensor
) -> Tensor:
    """Put ``values`` in a matrix with a column for each logit, on their device.

    A last row of ``fill`` stands for the heads that ``values`` does not know.
    """
    heads, width = 2 + max((head for head, _ in values), default=0), logits.shape[1]
    rows = [[fill] * width for _ in range(heads)]
    for (head, label), value in values.items():
        if 0 <= label < width:
            rows[head][label] = value
    precise = torch.promote_types(logits.dtype, torch.float32)
    dtype = precise if isinstance(fill, float) else None
    on_cpu = torch.tensor(rows, dtype=dtype, device="cpu")
    return on_cpu if logits.is_cpu else on_cpu.to(logits.device, non_blocking=True)


def head_rows(heads: Heads, table: Tensor) -> Heads:
    """Find each sample's row in a :func:`class_table`."""
    last = len(table) - 1
    return min(heads, last) if isinstance(heads, int) else heads.long().clamp(max=last)


def is_cross_entropy(criterion: Criterion | None) -> bool:
    """Tell whether the criterion is torch's own softmax cross-entropy."""
    if isinstance(criterion, nn.Module):
        return type(criterion).forward is nn.CrossEntropyLoss.forward
    return criterion is F.cross_entropy


def is_classification(output: Output, target: Any) -> bool:
    """Tell whether each sample has a row of logits and one integer label."""
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        return False
    has_classes = output.ndim == 2 and output.shape[1] > 1
    return has_classes and target.ndim == 1 and not target.is_floating_point()
