"""A digest of all that decides what an object does: its values, and users' code.

Installed packages count by name and version. Users' classes and functions count by
their compiled code, and by every variable that this code reads.
"""

from __future__ import annotations

import dis
import hashlib
import importlib.util
import logging
import site
import sys
import sysconfig
from contextlib import suppress
from io import IOBase
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Iterator

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.logging import BaseLogger

from .._avalanche.datasets import attribute_values, attributes_of, segments

_PLAIN = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    torch.dtype,
    torch.device,
)
_NO_EFFECT = (BaseLogger, IOBase, logging.Logger)
_LIBRARIES = (
    "rwalk_avalanche",
    "avalanche",
    "torch",
    "torchvision",
)  # even if editable
_INSTALLED = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)
_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_BOOKKEEPING = (
    "__doc__",
    "__module__",
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "_abc_impl",
    "__firstlineno__",
    "__annotations__",
)


def digest(*values: Any) -> str:
    """Sixteen hexadecimal digits, which are the same in every process."""
    return _Walk().digest(values)[:16]


def _is_users(module_name: str | None) -> bool:
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":  # a script, a notebook or exec()
        return True
    file = getattr(module, "__file__", None)
    library = module.__name__.partition(".")[0] in _LIBRARIES
    return bool(file) and not library and not str(file).startswith(_INSTALLED)


def _installed_name(module_name: str, name: str) -> list[Any]:
    package = sys.modules.get(module_name.partition(".")[0])
    return [module_name, name, str(getattr(package, "__dict__", {}).get("__version__"))]


class _Walk:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # holding each keeps its id unique

    def digest(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()
        if id(value) not in self._known:
            self._known[id(value)] = value, "an enclosing object"
            total = hashlib.sha256()
            for part in self._parts(value):
                is_raw = isinstance(part, memoryview)
                total.update(part if is_raw else self.digest(part).encode())
            self._known[id(value)] = value, total.hexdigest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, _NO_EFFECT):
            return []
        if type(value) in (list, tuple):
            return (
                [repr(value)]
                if set(map(type, value)) <= {*_PLAIN}
                else ["list", *value]
            )
        if type(value) is dict:
            return ["dict", *value.items()]
        if isinstance(value, (set, frozenset)):
            return sorted(map(self.digest, value))
        if isinstance(value, torch.Tensor):
            return _tensor_parts(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, memoryview(value.tobytes())]
        if isinstance(value, AvalancheDataset):  # it has caches, which fill with use
            attributes = {
                n: attribute_values(a) for n, a in attributes_of(value).items()
            }
            groups = [segments(data) for data in (value.train(), value.eval())]
            return [type(value), groups, attributes, value.collate_fn]
        if isinstance(value, (type, ModuleType, FunctionType, CodeType, MethodType)):
            return _code_parts(value)
        if isinstance(value, (staticmethod, classmethod)):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        with suppress(Exception):  # whatever pickle would store, if it can
            recipe = value.__reduce_ex__(4)
            if isinstance(recipe, str):
                return [recipe, getattr(value, "__wrapped__", None)]
            return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
        return [type(value), getattr(value, "__dict__", None)]


def _tensor_parts(tensor: torch.Tensor) -> list[Any]:
    if torch.nn.parameter.is_lazy(tensor):
        return ["not initialised"]
    values = tensor.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8)
    return [tensor.dtype, [*tensor.shape], tensor.requires_grad, values.numpy().data]


def _code_parts(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, ModuleType):
        if not _is_users(value.__name__):
            return _installed_name(value.__name__, "")
        return [{k: v for k, v in vars(value).items() if not k.startswith("__")}]
    if isinstance(value, type):
        if not _is_users(value.__module__):
            return _installed_name(value.__module__, value.__qualname__)
        members = {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING}
        return [value.__name__, value.__bases__, members]
    cells = {}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            cells[name] = cell.cell_contents
    module_name = value.__globals__.get("__name__")
    if not _is_users(module_name):  # a decorator's wrapper closes over the user's code
        return [*_installed_name(module_name, value.__code__.co_name), cells]
    read = _variables_read(value.__code__, {**value.__globals__, **cells})
    return [value.__code__, value.__defaults__, value.__kwdefaults__, list(read)]


def _variables_read(code: CodeType, variables: dict[str, Any]) -> Iterator[Any]:
    """Not a list that the code only appends to, which is a log and not a setting."""
    instructions = list(dis.get_instructions(code))
    for instruction, following in zip(instructions, instructions[1:]):
        name = instruction.argval
        attribute = (
            following.argval
            if following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            else None
        )
        if instruction.opname in _READS and name in variables and attribute != "append":
            value = variables[name]
            is_module = attribute and isinstance(value, ModuleType)
            yield vars(value).get(attribute, value) if is_module else value
        elif instruction.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError, OSError, TypeError, AttributeError):
                spec: Any = importlib.util.find_spec(name)
                yield Path(spec.origin).read_bytes()
        elif isinstance(name, CodeType):
            yield from _variables_read(name, variables)
