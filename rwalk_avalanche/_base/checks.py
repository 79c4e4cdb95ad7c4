"""Argument checks, each raising a ``ValueError`` that names the value."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any


def check_number(name: str, value: object, high: float = math.inf) -> float:
    """Return ``value`` as a float if it is finite and in ``[0, high]``."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and 0 <= number <= high:
            return number
    bounds = "a finite number >= 0" if high == math.inf else f"in [0, {high:g}]"
    raise ValueError(f"{name} must be {bounds}, got {value!r}")


def check_count(name: str, value: object, low: int = 0) -> int:
    """Return ``value`` as an int if it is an integer of at least ``low``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise ValueError(f"{name} must be an integer >= {low}, got {value!r}")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[object]) -> Any:
    """Return ``value`` if it is one of ``choices``."""
    if value not in list(choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, got {value!r}")
    return value


def check_repeats(name: str, value: object) -> int | str:
    """Return ``value`` if it is ``"auto"`` or a count of at least 1."""
    return value if value == "auto" else check_count(name, value, low=1)


def check_function(name: str, value: object) -> Any:
    """Return ``value`` if it is a function or None."""
    if value is not None and not callable(value):
        raise ValueError(f"{name} must be a function, got {value!r}")
    return value


def optional(check: Callable[..., Any]) -> Callable[..., Any]:
    """Make a check that lets None pass too."""

    def check_unless_none(name: str, value: object, *rest: object) -> Any:
        return None if value is None else check(name, value, *rest)

    return check_unless_none


class Setting:
    """An attribute that is checked whenever it is set, in ``__init__`` or later.

    :param check: one of this module's checks, which is given ``rest`` after the value.
    """

    def __init__(self, check: Callable[..., Any], *rest: object) -> None:
        self._check, self._rest = check, rest

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, holder: object, owner: type | None = None) -> Any:
        return self if holder is None else vars(holder)[self._name]

    def __set__(self, holder: object, value: object) -> None:
        vars(holder)[self._name] = self._check(self._name, value, *self._rest)
