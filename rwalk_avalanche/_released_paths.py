"""The module paths that pickles of release 0.1.0 name, and where each class is now."""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, Callable

_PACKAGE = __name__.rpartition(".")[0]

# old module: (the module that has its classes now, those classes)
_MOVED = {
    "exemplars": ("replay.exemplar", "Exemplar"),
    "logger": ("metrics.logger", "TidyCSVLogger"),
    "masking": ("plugins.loss_mask", "LossMaskPlugin"),
    "matrix": ("metrics.history", "History"),
    "metrics": ("metrics.plugin", "RWalkMetrics References"),
    "ordering": ("_released_paths", "OrderFreePlugin _Relay"),
    "plugins": (
        "plugins.regularisers",
        "RWalkPlugin EWCPlusPlusPlugin PathIntegralPlugin",
    ),
    "regulariser": ("_released_paths", "Regulariser"),
    "replay": ("replay.exemplar_replay", "ExemplarReplayPlugin"),
    "selection": (
        "replay.selection",
        "UniformSelectionStrategy EntropySelectionStrategy "
        "PlaneDistanceSelectionStrategy MeanOfFeaturesSelectionStrategy",
    ),
    "shaping": ("_released_paths", "LossShaper"),
    "storage": ("replay.buffer", "PerClassBuffer"),
}
_NOW_PACKAGES = ("metrics", "plugins", "replay")  # each calls finder() itself


def finder(old_path: str) -> Callable[[str], Any]:
    """A module's ``__getattr__``, which finds the classes that were at ``old_path``."""
    new_module, names = _MOVED[old_path.rpartition(".")[2]]

    def find(name: str) -> Any:
        if name not in names.split():
            raise AttributeError(f"module {old_path!r} has no attribute {name!r}")
        found = getattr(import_module(f"{_PACKAGE}.{new_module}"), name)
        for method in _RELAYED_METHODS.get(name, ()):
            setattr(found, method, _retired_method(method))
        return found

    return find


def register() -> None:
    """Make the old modules importable. Each loads nothing until a class is read."""
    for old_module in set(_MOVED).difference(_NOW_PACKAGES):
        path = f"{_PACKAGE}.{old_module}"
        sys.modules[path] = ModuleType(path)
        vars(sys.modules[path])["__getattr__"] = finder(path)


# A strategy that was saved from inside a callback also holds relays: plugins whose
# state is methods named _first_* and _last_*. They load as plugins without callbacks.
_RELAYED_METHODS = {
    "ExemplarReplayPlugin": ["_first_before_training_exp", "_first_after_training_exp"],
    "LossMaskPlugin": ["_first_before_training_exp"],
}


class _Relay:
    supports_distributed = True

    def __setstate__(self, state: Any) -> None:
        pass


def _retired_method(name: str) -> Callable[..., None]:
    """A stand-in for a method that a relay holds."""
    if not name.startswith(("_first_", "_last_")):
        raise AttributeError(name)
    return lambda *args, **kwargs: None


class _RetiredClass:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return _retired_method(name)


OrderFreePlugin = Regulariser = LossShaper = _RetiredClass()
