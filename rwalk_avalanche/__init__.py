"""Riemannian Walk (Chaudhry et al., ECCV 2018) as plugins for Avalanche.

The names in ``__all__`` are the public interface. They load on first use, so that
``rwalk-bench --help`` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from .checkpoint import save_checkpoint
    from .logger import TidyCSVLogger
    from .masking import LossMaskPlugin
    from .measures import average_accuracy, forgetting, intransigence, task_forgetting
    from .metrics import rwalk_metrics
    from .plots import plot_matrix, plot_measures, plot_plane, plot_tasks
    from .plugins import EWCPlusPlusPlugin, PathIntegralPlugin, RWalkPlugin
    from .reference import reference_accuracies
    from .replay import ExemplarReplayPlugin
    from .results import load_result
    from .selection import (
        EntropySelectionStrategy,
        MeanOfFeaturesSelectionStrategy,
        PlaneDistanceSelectionStrategy,
        UniformSelectionStrategy,
    )
    from .storage import PerClassBuffer

__version__ = "0.1.0"

__all__ = [
    "EWCPlusPlusPlugin",
    "EntropySelectionStrategy",
    "ExemplarReplayPlugin",
    "LossMaskPlugin",
    "MeanOfFeaturesSelectionStrategy",
    "PathIntegralPlugin",
    "PerClassBuffer",
    "PlaneDistanceSelectionStrategy",
    "RWalkPlugin",
    "TidyCSVLogger",
    "UniformSelectionStrategy",
    "average_accuracy",
    "forgetting",
    "intransigence",
    "load_result",
    "plot_matrix",
    "plot_measures",
    "plot_plane",
    "plot_tasks",
    "reference_accuracies",
    "rwalk_metrics",
    "save_checkpoint",
    "task_forgetting",
]

# Lightest first: the search stops at the first module that has the name.
_MODULES = (
    "measures results plots plugins selection storage replay masking metrics "
    "reference logger checkpoint"
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES.split():
            found = getattr(import_module(f".{module}", __name__), name, None)
            if found is not None:
                globals()[name] = found
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> List[str]:
    return [*__all__, "__version__"]
