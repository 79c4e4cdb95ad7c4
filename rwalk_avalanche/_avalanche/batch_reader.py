"""Reading whole batches of an ``AvalancheDataset``, without its work for each sample.

No sample is kept: each batch is read from the sources, and put through the transforms,
as they are at that moment. The sources in ``_slice`` are indexed a batch at a time, and
the transforms in ``_is_pure`` are applied a batch at a time. Any other source or
transform is called for each sample, in the batch's order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from avalanche.benchmarks.datasets.external_datasets.mnist import TensorMNIST
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.classification_dataset import lookup
from avalanche.benchmarks.utils.transform_groups import identity
from avalanche.benchmarks.utils.transforms import (
    MultiParamCompose,
    MultiParamTransform,
    MultiParamTransformCallable,
    TupleTransform,
)
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate
from torchvision.datasets import CIFAR10, MNIST, DatasetFolder
from torchvision.transforms import Compose, Normalize, ToTensor

from .._base.types import Batch, Sample, Targets
from .datasets import Segment, attribute_places, attributes_of, segments

# Each step is a place in a sample, and a function of what is there.
Steps = list[tuple[int, Any]]
_IMAGE_SOURCES = (TensorMNIST.__getitem__, MNIST.__getitem__, CIFAR10.__getitem__)


class _Pixels(NamedTuple):
    """What a source would give as PIL images: bytes, with any channels last."""

    values: Tensor


class BatchReader:
    """Gives what ``default_collate`` makes of samples of the datasets, joined."""

    def __init__(self, datasets: Sequence[AvalancheDataset]) -> None:
        self._segments: list[Segment] = []
        self._attributes: dict[str, list[tuple[Any, int]]] = {}
        self._segment_of = np.empty(sum(map(len, datasets)), int)
        self._index_of = np.empty_like(self._segment_of)  # in the segment's source
        start = 0
        for data in filter(len, datasets):
            for segment in segments(data):
                self._segment_of[start + segment.places] = len(self._segments)
                self._index_of[start + segment.places] = segment.indices
                self._segments.append(segment)
            for name, attribute in attributes_of(data).items():
                if attribute.use_in_getitem:
                    self._attributes.setdefault(name, []).extend(
                        attribute_places(attribute)
                    )
            start += len(data)

    @property
    def is_sliced(self) -> bool:
        """Tell whether all is read by the batch, so that a segment has one shape."""
        return all(
            _can_slice(source) and _are_pure(_steps_of(source, transforms))
            for source, _, _, transforms in self._segments
        )

    def by_segment(self, places: Sequence[int]) -> list[list[int]]:
        """Split ``places`` into a list for each source and its transforms."""
        chosen, numbers = np.asarray(places), self._segment_of[places]
        return [chosen[numbers == number].tolist() for number in np.unique(numbers)]

    def batch(self, places: Sequence[int]) -> Batch:
        """Read the batch of the samples at these places."""
        numbers = self._segment_of[places].tolist()
        indices = self._index_of[places].tolist()
        rows: dict[int, list[int]] = {}
        for row, number in enumerate(numbers):
            rows.setdefault(number, []).append(row)
        steps, columns, read = {}, {}, {}
        for number, group in rows.items():
            source, _, _, transforms = self._segments[number]
            found = _steps_of(source, transforms)
            if found is not None and _are_pure(found):
                steps[number] = found
                if _can_slice(source):
                    columns[number] = _slice(source, [indices[row] for row in group])
        for row, number in enumerate(numbers):
            if number not in columns:
                source, _, _, transforms = self._segments[number]
                pending = [] if number in steps else transforms
                read[row] = _transformed(source[indices[row]], pending)
        attributes = {
            name: default_collate([group[p][0][group[p][1]] for p in places])
            for name, group in self._attributes.items()
        }
        if isinstance(read.get(0), Mapping):
            return {**default_collate(list(read.values())), **attributes}
        for number, group in rows.items():
            if number not in columns:
                columns[number] = [*map(list, zip(*[read[row] for row in group]))]
            for position, step in steps.get(number, ()):
                columns[number][position] = _apply(step, columns[number][position])
        order = [row for group in rows.values() for row in group]
        by_position = zip(*[columns[number] for number in rows])
        return [*[_joined(group, order) for group in by_position], *attributes.values()]

    def targets(self) -> list[Targets]:
        """Read each sample's target, and leave its input unread where that can be."""
        result: list[Any] = [None] * len(self._segment_of)
        for number, (source, indices, _, transforms) in enumerate(self._segments):
            places = np.flatnonzero(self._segment_of == number)
            indices = self._index_of[places].tolist()
            steps = _steps_of(source, transforms)
            if steps is None:
                values = [_transformed(source[i], transforms)[1] for i in indices]
            else:
                values = _targets(source, indices)
                for step in (step for position, step in steps if position == 1):
                    values = _apply(step, values)
            for place, value in zip(places.tolist(), values):
                result[place] = value
        return result


def _transformed(sample: Sample, transforms: list[Any]) -> Sample:
    for transform in transforms:
        if isinstance(transform, MultiParamTransform):
            sample = transform(*sample)
        else:
            sample = [transform(sample[0]), *sample[1:]]
    return sample


def _joined(pieces: Sequence[Any], order: list[int]) -> Any:
    """Join the segments' pieces of one part of a batch. ``order`` has their rows."""
    if len(pieces) == 1 and isinstance(pieces[0], Tensor):
        return pieces[0]
    back = np.argsort(order)
    if all(isinstance(piece, Tensor) for piece in pieces):
        return torch.cat(list(pieces)).index_select(
            0, torch.as_tensor(back, device=pieces[0].device)
        )
    values = [value for piece in pieces for value in _one_by_one(piece)]
    if devices := [value.device for value in values if isinstance(value, Tensor)]:
        values = [torch.as_tensor(value, device=devices[0]) for value in values]
    return default_collate([values[row] for row in back.tolist()])


def _one_by_one(column: Any) -> list[Any]:
    if isinstance(column, _Pixels):
        return [Image.fromarray(image) for image in column.values.numpy()]
    return list(column)


# ---------------------------------------------------------------------- sources


def _under_subsets(source: Any, indices: list[int]) -> tuple[Any, list[int]]:
    while type(source) is Subset:
        source, indices = source.dataset, [int(source.indices[i]) for i in indices]
    return source, indices


def _getter(source: Any) -> Any:
    """Find the code that gives a source's samples, which a subclass may replace."""
    return type(_under_subsets(source, [])[0]).__getitem__


def _can_slice(source: Any) -> bool:
    return _getter(source) in (TensorDataset.__getitem__, *_IMAGE_SOURCES)


def _slice(source: Any, indices: list[int]) -> list[Any]:
    """Read the parts of these samples, before the source's own transforms."""
    getter, (source, indices) = _getter(source), _under_subsets(source, indices)
    rows = torch.tensor(indices)
    if getter is TensorDataset.__getitem__:
        return [
            tensor.index_select(0, rows.to(tensor.device)) for tensor in source.tensors
        ]
    images, targets = torch.as_tensor(source.data[indices]), _targets(source, indices)
    if getter is TensorMNIST.__getitem__:
        return [images.float().unsqueeze(1) / 255.0, targets]
    return [_Pixels(images), targets]


def _targets(source: Any, indices: list[int]) -> Any:
    """Read the targets, before the transforms that :func:`_steps_of` lists."""
    getter, (source, indices) = _getter(source), _under_subsets(source, indices)
    if getter is TensorDataset.__getitem__:
        return source.tensors[1][indices]
    if getter in _IMAGE_SOURCES and isinstance(source.targets, Tensor):
        return source.targets[indices].long().tolist()
    if getter in _IMAGE_SOURCES:
        return [source.targets[index] for index in indices]
    if getter is DatasetFolder.__getitem__:
        transform = source.target_transform or identity
        return [transform(source.samples[index][1]) for index in indices]
    return [source[index][1] for index in indices]


# ---------------------------------------------------------------------- transforms


def _steps_of(source: Any, transforms: list[Any]) -> Steps | None:
    """List what is done to a slice, or give None if a step takes several parts."""
    of_source: list[Any] = []
    if _getter(source) in _IMAGE_SOURCES:
        source = _under_subsets(source, [])[0]
        of_source = [TupleTransform([source.transform, source.target_transform])]
    steps = [
        step for transform in (*of_source, *transforms) for step in _flat(transform, 0)
    ]
    return None if any(position < 0 for position, _ in steps) else steps


def _flat(transform: Any, position: int) -> Steps:
    """List a transform's steps. One that may act on several parts has position −1."""
    kind = type(transform)
    if transform is None or transform is identity:
        return []
    if kind is Compose:
        return [step for part in transform.transforms for step in _flat(part, position)]
    if kind is TupleTransform:
        parts = enumerate(transform.transforms)
        return [step for place, part in parts for step in _flat(part, place)]
    if kind is MultiParamTransformCallable:
        return _flat(transform.transform, 0 if transform.max_params == 1 else -1)
    if kind is MultiParamCompose:
        pairs = zip(transform.transforms, transform.param_def)
        return [s for part, (_, most) in pairs for s in _flat(part, -(most != 1))]
    return [(-1 if isinstance(transform, MultiParamTransform) else position, transform)]


def _is_lookup(step: Any) -> bool:
    """Tell whether this is how Avalanche maps class labels."""
    return type(step) is partial and step.func is lookup


def _is_pure(step: Any) -> bool:
    if type(step) is Normalize:
        return not step.inplace
    return type(step) in (ToTensor, PixelsPermutation) or _is_lookup(step)


def _are_pure(steps: Steps | None) -> bool:
    return steps is not None and all([_is_pure(step) for _, step in steps])


def _apply(step: Any, column: Any) -> Any:
    """Apply a step to a column, which is a tensor, a list, or ``_Pixels``."""
    kind = type(step)
    if kind is ToTensor and isinstance(column, _Pixels):
        images = torch.atleast_3d(column.values)
        images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
        return images.contiguous().to(torch.get_default_dtype()).div(255)
    if kind in (Normalize, PixelsPermutation) and isinstance(column, list):
        column = torch.stack(column) if isinstance(column[0], Tensor) else column
    if isinstance(column, Tensor):
        if kind is Normalize and column.ndim > 3:
            return step(column)
        if kind is PixelsPermutation:
            order = torch.as_tensor(step.permutation, device=column.device)
            return column.flatten(1).index_select(1, order).view(column.shape)
        if _is_lookup(step) and column.ndim == 1:
            column = column.tolist()
    return [step(value) for value in _one_by_one(column)]
