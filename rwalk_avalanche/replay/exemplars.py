"""Samples copied out of their datasets, with the transforms still to be applied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor


@dataclass
class Exemplar:
    """One stored sample. Its ``transforms`` are None until restored after a load."""

    sample: Any  # before any transform
    attributes: dict[str, tuple[Any, bool]]  # value, and whether batches include it
    transforms: list[Any] | None  # innermost first
    source: list[int]  # experience, and index in it or −1
    checksum: float | None = None  # of the sample under the evaluation transforms
    rank: float = 0.0  # the lowest of a class are kept longest

    def encode(self) -> dict[str, Any]:
        """As tensors and plain values. Transforms are code, and are left out."""
        return {
            "sample": _encode(self.sample),
            "attributes": _encode(self.attributes),
            "transformed": self.transforms != [],
            "source": list(self.source),
            "checksum": self.checksum,
            "rank": self.rank,
        }

    @classmethod
    def decode(cls, state: dict[str, Any]) -> Exemplar:
        """The reverse of :meth:`encode`."""
        sample, attributes = _decode(state["sample"]), _decode(state["attributes"])
        transforms: Any = None if state["transformed"] else []
        source = list(state["source"])
        return cls(
            sample, attributes, transforms, source, state["checksum"], state["rank"]
        )


class Copies:
    """Gives a new copy on each read, since a transform may work in place."""

    def __init__(self, samples: list[Any]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return independent_copy(self._samples[index])


def independent_copy(value: Any) -> Any:
    """A copy that shares no memory: a view would keep its whole array alive."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, (np.ndarray, Image.Image)):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: independent_copy(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [independent_copy(item) for item in value]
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
