"""Reaching under an ``AvalancheDataset``, to its sources, transforms and attributes."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.data import _FlatDataWithTransform
from avalanche.benchmarks.utils.flat_data import FlatData
from avalanche.benchmarks.utils.transform_groups import DefaultTransformGroups, identity
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import VisionDataset
from torchvision.datasets.vision import StandardTransform

from .._base.checksums import same_checksum, sample_checksum
from .._base.no_trace import own_randomness
from .._base.types import Sample

Transforms = tuple[str, Any]  # a keyword of AvalancheDataset, and its transform groups
_KEYWORDS = ("frozen_transform_groups", "transform_groups")  # in the order applied


class Segment(NamedTuple):
    """Samples of a dataset that have one source, and the same transforms."""

    source: Any
    indices: np.ndarray  # in the source
    places: np.ndarray  # in the dataset
    transforms: list[Any]  # of the dataset's current group, innermost first


def segments(data: AvalancheDataset) -> list[Segment]:
    """Split the samples of ``data`` by their source."""
    everything = np.arange(len(data))
    group = data._flat_data._transform_groups.current_group
    whole = Segment(data._flat_data, everything, everything, [])
    return list(_split(whole, _FlatDataWithTransform, group))


def _split(segment: Segment, node_type: Any, group: str = "") -> Iterator[Segment]:
    node, indices, places, transforms = segment
    if not isinstance(node, node_type):
        yield segment
        return
    if group:
        of_node = (getattr(node, f"_{keyword}")[group] for keyword in _KEYWORDS)
        transforms = [*(t for t in of_node if t is not None), *transforms]
    if node._indices is not None:
        indices = np.array([node._indices[index] for index in indices.tolist()], int)
    parts = np.searchsorted(node._cumulative_sizes, indices, side="right")
    for part in np.unique(parts).tolist():
        inside, start = parts == part, node._cumulative_sizes[part - 1] if part else 0
        inner = node._datasets[part], indices[inside] - start, places[inside]
        yield from _split(Segment(*inner, transforms), node_type, group)


def attributes_of(data: AvalancheDataset) -> dict[str, Any]:
    """Give the dataset's ``DataAttribute`` objects, by name."""
    return getattr(data, "_data_attributes", {})


def attribute_places(attribute: DataAttribute) -> list[tuple[Any, int]]:
    """Find the sequence that has each sample's value, and the index there."""
    everything = np.arange(len(attribute))
    found: list[Any] = [None] * len(attribute)
    whole = Segment(getattr(attribute, "_data", attribute), everything, everything, [])
    for source, indices, places, _ in _split(whole, FlatData):
        for index, place in zip(indices.tolist(), places.tolist()):
            found[place] = source, index
    return found


def attribute_values(attribute: DataAttribute) -> list[Any]:
    """Do as ``list(attribute)``, many times faster."""
    return [source[index] for source, index in attribute_places(attribute)]


def task_labels(data: AvalancheDataset) -> list[int]:
    """List each sample's task label, or zeros if the dataset has none."""
    if not hasattr(data, "targets_task_labels"):
        return [0] * len(data)
    return [int(task) for task in attribute_values(data.targets_task_labels)]


class JoinableValues(FlatData):
    """An attribute's values. Avalanche's own cannot be followed by a constant one."""

    def concat(self, other: object) -> Any:
        return super().concat(
            other if isinstance(other, FlatData) else FlatData([other])
        )


def untransformed(
    data: AvalancheDataset, index: int
) -> tuple[Sample, list[Transforms]]:
    """Read ``data[index]`` before any transform or attribute, and list those."""
    return _untransformed(data._flat_data, index)


def _untransformed(
    data: AvalancheDataset, index: int
) -> tuple[Sample, list[Transforms]]:
    if isinstance(data, FlatData):
        part, inner = data._get_idx(index)
        sample, transforms = _untransformed(data._datasets[part], inner)
        for keyword in _KEYWORDS:
            groups = getattr(data, f"_{keyword}", None)
            if groups and any([groups["train"], *groups.transform_groups.values()]):
                transforms.append((keyword, copy(groups)))
        return sample, transforms
    if isinstance(data, AvalancheDataset):  # under a torch wrapper, in a fixed group
        sample, transforms = untransformed(data, index)
        group = data._flat_data._transform_groups.current_group
        extras = [a[index] for a in attributes_of(data).values() if a.use_in_getitem]
        fixed = [_always(groups[group]) for _, groups in transforms]
        return ((*sample, *extras) if extras else sample), fixed
    if type(data) is Subset:
        return _untransformed(data.dataset, int(data.indices[index]))
    if type(data) is ConcatDataset:
        part = int(np.searchsorted(data.cumulative_sizes, index, side="right"))
        start = data.cumulative_sizes[part - 1] if part else 0
        return _untransformed(data.datasets[part], index - start)
    if isinstance(data, VisionDataset) and getattr(data, "transform", None):
        return _under_torchvision_transform(data, index)
    return data[index], []


def _under_torchvision_transform(
    data: AvalancheDataset, index: int
) -> tuple[Sample, list[Transforms]]:
    """Take the transform off a sample, if putting it back gives the same sample."""
    bare = copy(data)
    bare.transform = identity
    bare.transforms = StandardTransform(
        identity, getattr(data, "target_transform", None)
    )
    with own_randomness(seed=0):
        expected = sample_checksum(data[index])
    try:
        with own_randomness(seed=0):
            first, *rest = bare[index]
            same = same_checksum(
                sample_checksum([data.transform(first), *rest]), expected
            )
        # A transform with a generator of its own never repeats itself.
        with own_randomness(seed=0):
            same = same or not same_checksum(sample_checksum(data[index]), expected)
    except (TypeError, AttributeError, ValueError):  # it needs the transformed input
        same = False
    return (bare[index], [_always(data.transform)]) if same else (data[index], [])


def _always(transform: Any) -> Transforms:
    return "frozen_transform_groups", DefaultTransformGroups(transform)
