"""Sending users' code to workers as the caller has it, and not as it is on disk."""

from __future__ import annotations

import io
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

# These are libraries even if they are installed as editable.
_LIBRARIES = "avalanche", "rwalk_avalanche", "torch", "torchvision"
_INSTALLED = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)
_UNPICKLABLE = (pickle.PicklingError, TypeError)


class Shipped:
    """A value, which a worker gets with the users' modules that it refers to.

    Users' functions that replace a library's, and torch's default dtype, go with it.

    :raises ValueError: if it has to go to workers, and cannot.
    """

    def __init__(self, value: object, to_workers: bool) -> None:
        self._value = value
        self._packed = _pack(value) if to_workers else b""

    def open(self) -> Any:
        """Get the value. In a worker, each call gives a new copy."""
        if self._value is not None:
            return self._value
        value, patches, dtype = pickle.loads(self._packed)
        for owner, name, function in patches:
            setattr(owner, name, function)
        torch.set_default_dtype(dtype)
        return value

    def __getstate__(self) -> dict[str, object]:
        return {"_value": None, "_packed": self._packed}


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


class _Pickler(cloudpickle.Pickler):
    """Keeps a user's module and its functions on one set of variables.

    cloudpickle alone gives the functions a copy, which the module's changes miss.

    :param from_disk: by ``id``, the module and name of each variable that cannot be
        pickled, such as a lock. A worker gets those by importing the module.
    """

    def __init__(
        self,
        file: io.BytesIO,
        modules: Mapping[str, ModuleType],
        from_disk: Mapping[int, tuple[str, str]],
    ) -> None:
        super().__init__(file)
        self._from_disk = from_disk
        self._blanks = {id(m): _Call(ModuleType, name) for name, m in modules.items()}
        for module in modules.values():
            self.globals_ref[id(vars(module))] = _Call(vars, self._blanks[id(module)])

    def reducer_override(self, value: object) -> Any:
        if id(value) in self._from_disk:
            return _imported, self._from_disk[id(value)]
        if id(value) in self._blanks:
            variables = {k: v for k, v in vars(value).items() if k != "__builtins__"}
            return _itself, (self._blanks[id(value)],), variables, None, None, _fill
        return super().reducer_override(value)


def _itself(module: ModuleType) -> ModuleType:
    return module


def _fill(module: ModuleType, variables: dict[str, Any]) -> None:
    """Give a module all its variables, and let later imports find it."""
    vars(module).update(variables)
    sys.modules[module.__name__] = module


def _imported(module: str, name: str) -> object:
    return getattr(import_module(module), name)


def _pack(value: object) -> bytes:
    loaded = {n: m for n, m in sys.modules.copy().items() if isinstance(m, ModuleType)}
    users = {name: module for name, module in loaded.items() if _is_users(name, module)}
    patches = [*_patches(loaded, {"__main__", *users})]

    def dumps(from_disk: Mapping[int, tuple[str, str]]) -> bytes:
        pickler = _Pickler(file := io.BytesIO(), users, from_disk)
        pickler.dump((value, patches, torch.get_default_dtype()))
        return file.getvalue()

    added = users.keys() - cloudpickle.list_registry_pickle_by_value()
    try:
        for name in added:
            cloudpickle.register_pickle_by_value(users[name])
        try:
            return dumps({})
        except _UNPICKLABLE:
            return dumps(dict(_unpicklable_variables(users)))
    except _UNPICKLABLE as error:
        raise ValueError(
            f"it cannot be sent to workers ({error}): use jobs=1"
        ) from None
    finally:
        for name in added & cloudpickle.list_registry_pickle_by_value():
            cloudpickle.unregister_pickle_by_value(users[name])


def _unpicklable_variables(
    modules: Mapping[str, ModuleType],
) -> Iterator[tuple[int, tuple[str, str]]]:
    """Find the modules' data that cannot be pickled. Code always goes by value."""
    for module_name, module in modules.items():
        for name, value in [*vars(module).items()]:
            is_code = isinstance(value, (FunctionType, type, ModuleType))
            if not is_code and name != "__builtins__":
                try:
                    cloudpickle.dumps(value)
                except _UNPICKLABLE:
                    yield id(value), (module_name, name)


def _is_users(name: str, module: ModuleType) -> bool:
    file = str(vars(module).get("__file__"))
    is_library = name.partition(".")[0] in _LIBRARIES or file.startswith(_INSTALLED)
    return file.endswith(".py") and module.__name__ == name and not is_library


def _patches(loaded: dict[str, ModuleType], users: set[str]) -> Iterator[Any]:
    """Find each function of a user's that stands in a library, with its owner."""
    for module_name, module in loaded.items():
        if module_name.partition(".")[0] in _LIBRARIES:
            classes = [
                member
                for member in [*vars(module).values()]
                if issubclass(type(member), type) and member.__module__ == module_name
            ]
            for owner in module, *classes:
                for name, member in [*vars(owner).items()]:
                    if (
                        type(member) is FunctionType
                        and member.__globals__.get("__name__") in users
                    ):
                        yield owner, name, member
