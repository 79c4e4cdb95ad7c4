"""Telling samples and weights apart by their content."""

from __future__ import annotations

import hashlib
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from numbers import Number

import numpy as np
import torch
from torch import Tensor, nn

from .parameters import as_real, solved_names, tracked
from .types import Sample

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sample_checksum(sample: Sample) -> float:
    """Compute a number that tells samples apart, and that rounding hardly moves."""
    values = np.concatenate([np.zeros(1), *_numbers(sample)])
    values[~np.isfinite(values)] = 0
    return float((values * _place_weights(len(values))).sum())


@lru_cache(maxsize=1)
def _place_weights(count: int) -> np.ndarray:
    """Give each place another weight, so that the order of the values counts."""
    return 2 + np.cos(np.arange(count))


def same_checksum(first: float, second: float) -> bool:
    """Tell whether two checksums are of the same sample."""
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-5)


def _numbers(value: Sample) -> Iterator[np.ndarray]:
    if isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense()
        value = (dense.abs() if dense.is_complex() else dense).double().numpy()
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(item)
    elif isinstance(value, str):
        yield np.array([zlib.crc32(value.encode()) % 1000])
    elif isinstance(value, Number) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "buif":
            yield array.ravel()


def tensors_checksum(tensors: Iterable[Tensor]) -> str:
    """Hash sums of the values' bits, which are the same on any device."""
    bits = [
        tensor.detach().view(_INTEGERS[tensor.element_size()]) for tensor in tensors
    ]
    sums = [
        part.sum(dtype=torch.int64) for whole in bits for part in (whole, whole * whole)
    ]
    totals = torch.stack([s.to(sums[0].device) for s in sums]).tolist() if sums else []
    return hashlib.sha256(repr(totals).encode()).hexdigest()


def weights_checksum(model: nn.Module, with_solved_head: bool = False) -> str:
    """Compute a value that is the same only while the trainable weights are."""
    left_out = set() if with_solved_head else solved_names(model)
    weights = as_real(tracked(model)).items()
    return tensors_checksum(weight for name, weight in weights if name not in left_out)
