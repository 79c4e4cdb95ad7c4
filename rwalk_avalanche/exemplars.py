"""Samples copied out of their datasets, with the transforms still to be applied."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Sequence

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareClassificationDataset,
)
from avalanche.benchmarks.utils.flat_data import FlatData
from avalanche.benchmarks.utils.transform_groups import (
    DefaultTransformGroups,
    identity,
)
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import VisionDataset


@dataclass
class Exemplar:
    """One stored sample. Its ``transforms`` are None until restored after a load."""

    sample: Any  # before any transform
    attributes: dict[str, tuple[Any, bool]]  # value, and whether batches include it
    transforms: list[tuple[str, Any]] | None  # innermost first, as dataset keywords
    source: list[int]  # experience, and index in it or −1

    @classmethod
    def copy_of(cls, data: Any, index: int, source: list[int]) -> Exemplar:
        """A copy of ``data[index]`` that keeps nothing else of ``data`` alive."""
        sample, transforms = untransformed(data._flat_data, index)
        attributes = {
            name: (_own(attribute[index]), attribute.use_in_getitem)
            for name, attribute in data._data_attributes.items()
        }
        return cls(_own(sample), attributes, transforms, source)

    def encode(self) -> dict[str, Any]:
        """As tensors and plain values. Transforms are code, and are left out."""
        return {
            "sample": _encode(self.sample),
            "attributes": _encode(self.attributes),
            "transformed": self.transforms != [],
            "source": list(self.source),
        }

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Exemplar:
        """The reverse of :meth:`encode`."""
        sample, attributes = _decode(state["sample"]), _decode(state["attributes"])
        transforms: Any = None if state["transformed"] else []
        return cls(sample, attributes, transforms, list(state["source"]))


def untransformed(data: Any, index: int) -> tuple[Any, list[tuple[str, Any]]]:
    """``data[index]`` before any transform, and the transforms that apply to it."""
    if isinstance(data, FlatData):
        part, inner = data._get_idx(index)
        sample, transforms = untransformed(data._datasets[part], inner)
        for keyword in "frozen_transform_groups", "transform_groups":
            groups = getattr(data, f"_{keyword}", None)
            if groups and any([groups["train"], *groups.transform_groups.values()]):
                transforms.append((keyword, copy(groups)))
        return sample, transforms
    if isinstance(data, AvalancheDataset):  # under a torch wrapper, in a fixed group
        sample, transforms = untransformed(data._flat_data, index)
        group = data._flat_data._transform_groups.current_group
        extras = [a[index] for a in data._data_attributes.values() if a.use_in_getitem]
        fixed = [_always(groups[group]) for _, groups in transforms]
        return ((*sample, *extras) if extras else sample), fixed
    if type(data) is Subset:
        return untransformed(data.dataset, int(data.indices[index]))
    if type(data) is ConcatDataset:
        part = int(np.searchsorted(data.cumulative_sizes, index, side="right"))
        start = data.cumulative_sizes[part - 1] if part else 0
        return untransformed(data.datasets[part], index - start)
    if isinstance(data, VisionDataset) and getattr(data, "transform", None):
        bare = copy(data)
        bare.transform = identity
        return bare[index], [_always(data.transform)]
    return data[index], []


def _always(transform: Any) -> tuple[str, Any]:
    return "frozen_transform_groups", DefaultTransformGroups(transform)


def as_dataset(exemplars: Sequence[Exemplar], collate_fn: Any) -> AvalancheDataset:
    """The exemplars as a dataset with working ``train()`` and ``eval()``."""
    parts = []
    for _, neighbours in groupby(exemplars, key=_transform_ids):
        alike = list(neighbours)
        part = AvalancheDataset([[exemplar.sample for exemplar in alike]])
        for keyword, groups in alike[0].transforms or ():
            part = AvalancheDataset([part], **{keyword: copy(groups)})
        parts.append(part)
    attributes = [
        DataAttribute([e.attributes[name][0] for e in exemplars], name, in_batches)
        for name, (_, in_batches) in (exemplars[0].attributes if parts else {}).items()
        if all(name in e.attributes for e in exemplars)
    ]
    return TaskAwareClassificationDataset(
        parts, data_attributes=attributes, collate_fn=collate_fn
    )


def _transform_ids(exemplar: Exemplar) -> list[Any]:
    return [
        (keyword, id(groups["train"]), id(groups["eval"]))
        for keyword, groups in exemplar.transforms or ()
    ]


def _own(value: Any) -> Any:
    """A copy that shares no memory: a view would keep its whole array alive."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, (np.ndarray, Image.Image)):
        return value.copy()
    if isinstance(value, dict):
        return {key: _own(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(map(_own, value))
    return value


def _encode(value: Any) -> list[Any]:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (Tensor, int, float, str)):
        return ["plain", value]
    if isinstance(value, np.ndarray):
        return ["array", torch.tensor(value)]
    if isinstance(value, Image.Image):
        pixels = torch.frombuffer(bytearray(value.tobytes()), dtype=torch.uint8)
        return ["image", [value.mode, list(value.size), pixels, value.getpalette()]]
    if isinstance(value, dict):
        return ["dict", {key: _encode(item) for key, item in value.items()}]
    if isinstance(value, tuple):
        return ["tuple", [_encode(item) for item in value]]
    raise ValueError(f"cannot save an exemplar that holds a {type(value).__name__}")


def _decode(encoded: Sequence[Any]) -> Any:
    kind, value = encoded
    if kind == "array":
        return value.cpu().numpy()
    if kind == "image":
        mode, size, pixels, palette = value
        image = Image.frombytes(mode, tuple(size), pixels.cpu().numpy().tobytes())
        if palette:
            image.putpalette(palette)
        return image
    if kind == "dict":
        return {key: _decode(item) for key, item in value.items()}
    if kind == "tuple":
        return tuple(map(_decode, value))
    return value.cpu() if isinstance(value, Tensor) else value
