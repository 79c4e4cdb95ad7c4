"""Each sample's class, as the training loss sees it."""

from __future__ import annotations

from typing import Any, Sequence, Tuple

import torch
from torch import Tensor, nn

from .datasets import attribute_values
from .extra_passes import BatchReader, batch_targets, borrowed, task_labels
from .strategies import Strategy, criterion_of

TaskClass = Tuple[int, int]  # a task label and a class label

_REGRESSION_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_PROBES = 8  # samples that check `targets`, besides one of each class


class NoClassesError(ValueError):
    """The targets do not give each sample exactly one class."""


def class_labels(targets: Any, criterion: Any, any_whole_number: bool = True) -> Tensor:
    """One int64 label a sample, from labels, a column of them, or class probabilities.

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


def task_class_pairs(strategy: Strategy, data: Any) -> list[TaskClass]:
    """Each sample's task label and class label.

    The dataset's ``targets`` are used if a few samples bear them out. Otherwise, as
    under a target transform, all samples are read.

    :raises NoClassesError: with the cause.
    """
    if not len(data):
        return []
    reader = BatchReader(strategy, data, from_memory=False)
    labels = _declared_labels(data)

    def read(indices: Sequence[int]) -> list[int]:
        reader.load(indices)
        targets, criterion = batch_targets(strategy), criterion_of(strategy)
        return class_labels(targets, criterion, labels is not None).tolist()

    with borrowed(strategy):
        one_of_each = {label: index for index, label in enumerate(labels or ())}
        spread = range(0, len(data), max(1, len(data) // _PROBES))
        probes = sorted({*one_of_each.values(), *spread})
        if labels is None or any(read([index]) != [labels[index]] for index in probes):
            found = {
                i: c for chunk in reader.chunks() for i, c in zip(chunk, read(chunk))
            }
            labels = [found[index] for index in range(len(data))]
    return list(zip(task_labels(data), labels))


def _declared_labels(data: Any) -> list[int] | None:
    try:
        return [int(label) for label in attribute_values(data.targets)]
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None  # there are none, or they are not single numbers


def classes_needed_by(owner: Any, strategy: Strategy, data: Any) -> list[TaskClass]:
    """:func:`task_class_pairs`, with ``owner`` named in the refusal."""
    try:
        return task_class_pairs(strategy, data)
    except NoClassesError as error:
        message = f"{type(owner).__name__} needs one class for each sample, and {error}"
        raise NoClassesError(message) from None
