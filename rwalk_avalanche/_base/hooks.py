"""Changing a model or an object for a while, in ways that no copy of it keeps."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


class Hook:
    """A module's hook. In a copy or a pickle of the model, it does nothing."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> object:
        return self._function(*arguments)

    def __reduce__(self) -> Any:
        return partial, (sys.audit, "rwalk_avalanche.hook")


def shadowed(owner: object, **attributes: object) -> ExitStack:
    """Give the object itself these attributes, until the result is closed."""
    undo, own_attributes = ExitStack(), vars(owner)
    for name, value in attributes.items():
        if name in own_attributes:
            undo.callback(own_attributes.__setitem__, name, own_attributes[name])
        else:
            undo.callback(own_attributes.pop, name, None)
        own_attributes[name] = value
    return undo
