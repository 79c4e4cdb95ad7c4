"""Argument checks, each raising a ``ValueError`` that names the value."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_number(name: str, value: Any, high: float = math.inf) -> float:
    """Return ``value`` as a float if it is finite and in ``[0, high]``."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and 0 <= number <= high:
            return number
    bounds = "a finite number >= 0" if high == math.inf else f"in [0, {high:g}]"
    raise ValueError(f"{name} must be {bounds}, got {value!r}")


def check_count(name: str, value: Any, low: int = 0) -> int:
    """Return ``value`` as an int if it is an integer of at least ``low``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise ValueError(f"{name} must be an integer >= {low}, got {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Return ``value`` if it is one of ``choices``."""
    if value not in list(choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, got {value!r}")
    return value
