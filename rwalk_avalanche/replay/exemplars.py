"""Samples copied out of their datasets, with the transforms still to be applied."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .._base.checksums import same_checksum, sample_checksum
from .._base.no_trace import own_randomness
from .._base.parameters import loaded_classes
from .._base.types import Sample
from .._stored.states import State

_SAMPLES_IN_CHECKSUM = 32


@dataclass
class Exemplar:
    """One stored sample. Its ``transforms`` are None until restored after a load."""

    sample: Any  # before any transform
    attributes: dict[str, tuple[Any, bool]]  # value, and whether batches include it
    transforms: list[Any] | None  # innermost first
    source: list[int]  # experience, and index in it or −1
    checksum: float | None = None  # of the sample under the evaluation transforms
    rank: float = 0.0  # the lowest of a class are kept longest
    arrival: float | None = None  # the checksum of the samples that it came with

    def came_with(self, arrival: float) -> bool:
        """Tell whether it was chosen from the samples that have this checksum."""
        return self.arrival is not None and same_checksum(self.arrival, arrival)

    def encode(self) -> State:
        """Write it as tensors and plain values, without its transforms."""
        return {
            "sample": _encode(self.sample),
            "attributes": _encode(self.attributes),
            "transformed": self.transforms != [],
            "source": list(self.source),
            "checksum": self.checksum,
            "rank": self.rank,
            "arrival": self.arrival,
        }

    @classmethod
    def decode(cls, state: State) -> Exemplar:
        """Undo :meth:`encode`."""
        sample, attributes = _decode(state["sample"]), _decode(state["attributes"])
        transforms: Any = None if state["transformed"] else []
        source = list(state["source"])
        numbers = (state[name] for name in ("checksum", "rank", "arrival"))
        return cls(sample, attributes, transforms, source, *numbers)


def arrival_checksum(read: Callable[[int], Any], count: int) -> float:
    """Tell a class's ``count`` samples of one task from those of any other.

    Single samples may well be equal, so it goes by their count and places.
    """
    places = range(0, count, max(1, count // _SAMPLES_IN_CHECKSUM))
    with own_randomness(seed=0):
        return sample_checksum([count, *map(read, places)])


class Copies:
    """Gives a new copy on each read, since a transform may work in place."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        return independent_copy(self._samples[index])


def on_devices_of(value: Sample, like: Sample) -> Sample:
    """Move each tensor of a sample to where another sample has that part."""
    if isinstance(value, Tensor) and isinstance(like, Tensor):
        return value.to(like.device)
    if isinstance(value, Mapping) and isinstance(like, Mapping):
        return {key: on_devices_of(item, like.get(key)) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and isinstance(like, (tuple, list)):
        items = [*map(on_devices_of, value, like), *value[len(like) :]]
        return getattr(value, "_make", type(value))(items)
    return value


def independent_copy(value: Sample) -> Sample:
    """Copy a sample, sharing no memory: a view would keep its whole array alive."""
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


def _encode(value: Sample) -> list[Any]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, loaded_classes("torchvision.tv_tensors", "TVTensor")):
        options = {
            k: v.name if isinstance(v, Enum) else v for k, v in vars(value).items()
        }
        return ["tv_tensor", [type(value).__name__, value.as_subclass(Tensor), options]]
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


def _decode(encoded: Sequence[Any]) -> Sample:
    kind, value = encoded
    if kind == "array":
        return value.cpu().numpy()
    if kind == "image":
        mode, size, pixels, palette = value
        image = Image.frombytes(mode, tuple(size), pixels.cpu().numpy().tobytes())
        if palette:
            image.putpalette(palette)
        return image
    if kind == "tv_tensor":
        from torchvision import tv_tensors  # slow to import, and seldom needed

        name, values, options = value
        return getattr(tv_tensors, name)(values.cpu(), **options)
    if kind == "dict":
        return {key: _decode(item) for key, item in value.items()}
    if kind == "list":
        return list(map(_decode, value))
    if kind == "tuple":
        return tuple(map(_decode, value))
    return value.cpu() if isinstance(value, Tensor) else value
