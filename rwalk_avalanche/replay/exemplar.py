"""Samples copied out of their datasets, with the transforms still to be applied."""

from __future__ import annotations

from copy import copy, deepcopy
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareClassificationDataset,
)
from PIL import Image
from torch import Tensor

from .._avalanche.datasets import Transforms, attributes_of, untransformed
from ..core.no_trace import own_randomness
from ..core.samples import same_signature, signature


@dataclass
class Exemplar:
    """One stored sample. Its ``transforms`` are None until restored after a load."""

    sample: Any  # before any transform
    attributes: dict[str, tuple[Any, bool]]  # value, and whether batches include it
    transforms: list[Transforms] | None  # innermost first
    source: list[int]  # experience, and index in it or −1
    transformed_signature: float | None = None  # under the evaluation transforms

    @classmethod
    def copy_of(cls, data: AvalancheDataset, index: int, source: list[int]) -> Exemplar:
        """A copy of ``data[index]`` that keeps nothing else of ``data`` alive."""
        sample, transforms = untransformed(data, index)
        attributes = {
            name: (_independent(attribute[index]), attribute.use_in_getitem)
            for name, attribute in attributes_of(data).items()
        }
        exemplar = cls(_independent(sample), attributes, transforms, source)
        if transforms:
            exemplar.transformed_signature = _transformed_signature(data, index)
        return exemplar

    def is_copy_of(self, data: AvalancheDataset, index: int) -> bool:
        """Whether that sample may be this one, transforms aside."""
        attributes = attributes_of(data)
        for name in (
            {"targets", "targets_task_labels"} & {*attributes} & {*self.attributes}
        ):
            if signature(attributes[name][index]) != signature(
                self.attributes[name][0]
            ):
                return False
        first, second = (signature(untransformed(data, index)[0]) for _ in range(2))
        is_random = not same_signature(first, second)
        return is_random or same_signature(first, signature(self.sample))

    def is_transformed_as(self, data: AvalancheDataset, index: int) -> bool:
        """Whether that sample comes out of its transforms as this one did, if known."""
        known = self.transformed_signature
        return known is None or same_signature(
            known, _transformed_signature(data, index)
        )

    def encode(self) -> dict[str, Any]:
        """As tensors and plain values. Transforms are code, and are left out."""
        return {
            "sample": _encode(self.sample),
            "attributes": _encode(self.attributes),
            "transformed": self.transforms != [],
            "source": list(self.source),
            "signature": self.transformed_signature,
        }

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Exemplar:
        """The reverse of :meth:`encode`."""
        sample, attributes = _decode(state["sample"]), _decode(state["attributes"])
        transforms: Any = None if state["transformed"] else []
        return cls(
            sample,
            attributes,
            transforms,
            list(state["source"]),
            state.get("signature"),
        )


def _transformed_signature(data: AvalancheDataset, index: int) -> float:
    with own_randomness(seed=0):
        return signature(data.eval()[index])


class _Copies:
    """Gives a new copy on each read, since a transform may work in place."""

    def __init__(self, samples: list[Any]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return _independent(self._samples[index])


def as_dataset(exemplars: Sequence[Exemplar], collate_fn: Any) -> AvalancheDataset:
    """The exemplars as a dataset with working ``train()`` and ``eval()``."""
    parts = []
    for _, neighbours in groupby(exemplars, key=_transform_ids):
        alike = list(neighbours)
        part = AvalancheDataset([_Copies([exemplar.sample for exemplar in alike])])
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


def _independent(value: Any) -> Any:
    """A copy that shares no memory: a view would keep its whole array alive."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, (np.ndarray, Image.Image)):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _independent(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [_independent(item) for item in value]
        return getattr(value, "_make", type(value))(items)  # _make: a named tuple
    return deepcopy(value)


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
    if isinstance(value, (tuple, list)):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [_encode(item) for item in value]]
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
    if kind == "list":
        return list(map(_decode, value))
    if kind == "tuple":
        return tuple(map(_decode, value))
    return value.cpu() if isinstance(value, Tensor) else value
