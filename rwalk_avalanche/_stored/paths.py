"""The private module paths that pickles of releases 0.1.0 and 0.2.0 name."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_RULES = (
    "UniformSelectionStrategy EntropySelectionStrategy "
    "PlaneDistanceSelectionStrategy MeanOfFeaturesSelectionStrategy"
)
_RELEASED_NAMES = {
    # 0.1.0
    "exemplars": "Exemplar",
    "logger": "TidyCSVLogger",
    "masking": "LossMaskPlugin",
    "matrix": "History",
    "metrics": "RWalkMetrics References",
    "ordering": "OrderFreePlugin _Relay",
    "plugins": "RWalkPlugin EWCPlusPlusPlugin PathIntegralPlugin",
    "regulariser": "Regulariser",
    "replay": "ExemplarReplayPlugin",
    "selection": _RULES,
    "shaping": "LossShaper",
    "storage": "PerClassBuffer",
    # 0.2.0
    "_avalanche.decoded": "Decoded Decoder",
    "core.any_loop": "RWalk EWCPlusPlus PathIntegral",
    "core.soap": "ConvSOAP",
    "metrics.capacity": "CapacityMetrics",
    "metrics.history": "History",
    "metrics.logger": "TidyCSVLogger",
    "metrics.plugin": "RWalkMetrics References",
    "metrics.tally": "Tally",
    "plugins.augment": "random_shift_flip random_warp",
    "plugins.in_memory": "InMemoryPlugin _Fetcher _Served _Shuffles",
    "replay.buffer": "PerClassBuffer",
    "replay.exemplar": "Exemplar _Copies",
    "replay.exemplar_replay": "ExemplarReplayPlugin",
    "replay.gaussian_replay": "GaussianReplayPlugin _ClassModel",
    "replay.selection": _RULES,
}
_STILL_PACKAGES = ("metrics", "plugins", "replay")  # each calls finder() itself

# A strategy that 0.1.0 saved from inside a callback holds relays: plugins whose state
# is methods named _first_* and _last_*. They load as plugins without callbacks.
_RELAYED_METHODS = {
    "ExemplarReplayPlugin": ["_first_before_training_exp", "_first_after_training_exp"],
    "LossMaskPlugin": ["_first_before_training_exp"],
}


class Retired:
    """Holds the attributes of a private class that is gone, for a migration to read."""

    def __new__(cls, *fields: object) -> Retired:
        return super().__new__(cls)

    def batch(self) -> None:
        """Stand in for a method that a loader of 0.2.0 holds, and never calls again."""


class Relay:
    """What a relay loads as."""

    supports_distributed = True

    def __setstate__(self, state: Any) -> None:
        pass


class _OwnerOfRelayedMethods:
    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith(("_first_", "_last_")):
            raise AttributeError(name)
        return _do_nothing


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def _stand_in(name: str) -> Any:
    package = import_module(_PACKAGE)
    if name in package.__all__:
        return getattr(package, name)
    if name in ("OrderFreePlugin", "Regulariser", "LossShaper"):
        return _OwnerOfRelayedMethods()
    if name == "_Copies":
        return import_module(f"{_PACKAGE}.replay.exemplars").Copies
    return Relay if name == "_Relay" else Retired


def finder(old_path: str) -> Callable[[str], Any]:
    """Make a module's ``__getattr__``, which finds the classes of ``old_path``."""
    names = _RELEASED_NAMES[old_path.partition(".")[2]].split()

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {old_path!r} has no attribute {name!r}")
        found = _stand_in(name)
        for method in _RELAYED_METHODS.get(name, ()):
            setattr(found, method, _do_nothing)
        return found

    return find


def register_released_modules() -> None:
    """Make the old modules importable. Each loads nothing until a class is read."""
    for old_module in _RELEASED_NAMES.keys() - _STILL_PACKAGES:
        path = f"{_PACKAGE}.{old_module}"
        sys.modules[path] = ModuleType(path)
        vars(sys.modules[path])["__getattr__"] = finder(path)
