"""Sending users' code to workers as the caller has it, and not as it is on disk."""

from __future__ import annotations

import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

_LIBRARIES = (
    "avalanche",
    "rwalk_avalanche",
    "torch",
    "torchvision",
)  # even if editable
_INSTALLED = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


class Shipped:
    """A value, which a worker gets with the users' modules that it refers to.

    Users' functions that replace a library's, and torch's default dtype, go with it.

    :raises ValueError: if it has to go to workers, and cannot.
    """

    def __init__(self, value: Any, to_workers: bool) -> None:
        self._value = value
        self._packed = _pack(value) if to_workers else b""

    def open(self) -> Any:
        """The value. In a worker, each call gives a new copy."""
        if self._value is not None:
            return self._value
        value, patches, dtype = pickle.loads(self._packed)
        for owner, name, function in patches:
            setattr(owner, name, function)
        torch.set_default_dtype(dtype)
        return value

    def __getstate__(self) -> dict[str, Any]:
        return {"_value": None, "_packed": self._packed}


def _pack(value: Any) -> bytes:
    loaded = {n: m for n, m in sys.modules.copy().items() if isinstance(m, ModuleType)}
    users = {name: own for name, own in loaded.items() if _is_users(name, own)}
    patches = [*_patches(loaded, {"__main__", *users})]
    added = users.keys() - cloudpickle.list_registry_pickle_by_value()
    try:
        for name in added:
            cloudpickle.register_pickle_by_value(users[name])
        return cloudpickle.dumps((value, patches, torch.get_default_dtype()))
    except (pickle.PicklingError, TypeError) as error:
        raise ValueError(
            f"it cannot be sent to workers ({error}): use jobs=1"
        ) from None
    finally:
        for name in added & cloudpickle.list_registry_pickle_by_value():
            cloudpickle.unregister_pickle_by_value(users[name])


def _is_users(name: str, module: ModuleType) -> bool:
    file = str(vars(module).get("__file__"))
    is_library = name.partition(".")[0] in _LIBRARIES or file.startswith(_INSTALLED)
    return file.endswith(".py") and module.__name__ == name and not is_library


def _patches(loaded: dict[str, ModuleType], users: set[str]) -> Iterator[Any]:
    """The owner, name and function wherever a user's stands in a library."""
    for module_name, module in loaded.items():
        if module_name.partition(".")[0] in _LIBRARIES:
            classes = [
                own
                for own in [*vars(module).values()]
                if issubclass(type(own), type) and own.__module__ == module_name
            ]
            for owner in module, *classes:
                for name, own in [*vars(owner).items()]:
                    if (
                        type(own) is FunctionType
                        and own.__globals__.get("__name__") in users
                    ):
                        yield owner, name, own
