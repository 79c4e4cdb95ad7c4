"""Telling samples apart by their content, whatever they are made of."""

from __future__ import annotations

import math
import zlib
from numbers import Number
from typing import Any, Iterator, Mapping

import numpy as np
from torch import Tensor


def signature(sample: Any) -> float:
    """A number that differs between samples, and that rounding errors hardly move."""
    values = np.nan_to_num(
        np.concatenate([np.zeros(1), *_numbers(sample)]), False, 0, 0, 0
    )
    return float((values * (2 + np.cos(np.arange(len(values))))).sum())


def same_signature(first: float, second: float) -> bool:
    """Whether two signatures are of the same sample."""
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-5)


def _numbers(value: Any) -> Iterator[np.ndarray]:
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
