"""Riemannian Walk (Chaudhry et al., ECCV 2018) for Avalanche, and for any other loop.

The names in ``__all__`` are the public interface. They load on first use, so that
``RWalk`` does not wait for Avalanche, nor ``rwalk-bench --help`` for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, List

from . import _released_paths

if TYPE_CHECKING:
    from ._avalanche.checkpoint import save_checkpoint as save_checkpoint
    from .bench.compare import compare as compare
    from .core.any_loop import EWCPlusPlus as EWCPlusPlus
    from .core.any_loop import PathIntegral as PathIntegral
    from .core.any_loop import RWalk as RWalk
    from .core.soap import ConvSOAP as ConvSOAP
    from .metrics.capacity import capacity_metrics as capacity_metrics
    from .metrics.logger import TidyCSVLogger as TidyCSVLogger
    from .metrics.measures import average_accuracy as average_accuracy
    from .metrics.measures import forgetting as forgetting
    from .metrics.measures import intransigence as intransigence
    from .metrics.measures import task_forgetting as task_forgetting
    from .metrics.plugin import rwalk_metrics as rwalk_metrics
    from .metrics.reference import reference_accuracies as reference_accuracies
    from .plugins.augment import random_shift_flip as random_shift_flip
    from .plugins.augment import random_warp as random_warp
    from .plugins.in_memory import InMemoryPlugin as InMemoryPlugin
    from .plugins.loss_mask import LossMaskPlugin as LossMaskPlugin
    from .plugins.regularisers import EWCPlusPlusPlugin as EWCPlusPlusPlugin
    from .plugins.regularisers import PathIntegralPlugin as PathIntegralPlugin
    from .plugins.regularisers import RWalkPlugin as RWalkPlugin
    from .replay.buffer import PerClassBuffer as PerClassBuffer
    from .replay.exemplar_replay import ExemplarReplayPlugin as ExemplarReplayPlugin
    from .replay.gaussian_replay import GaussianReplayPlugin as GaussianReplayPlugin
    from .replay.selection import EntropySelectionStrategy as EntropySelectionStrategy
    from .replay.selection import (
        MeanOfFeaturesSelectionStrategy as MeanOfFeaturesSelectionStrategy,
    )
    from .replay.selection import (
        PlaneDistanceSelectionStrategy as PlaneDistanceSelectionStrategy,
    )
    from .replay.selection import UniformSelectionStrategy as UniformSelectionStrategy
    from .results.collection import load_results as load_results
    from .results.files import load_result as load_result
    from .results.files import save_result as save_result
    from .results.plots import plot_capacity as plot_capacity
    from .results.plots import plot_matrix as plot_matrix
    from .results.plots import plot_measures as plot_measures
    from .results.plots import plot_plane as plot_plane
    from .results.plots import plot_tasks as plot_tasks

__version__ = "0.2.0"

_NAMES_BY_MODULE = {
    "_avalanche.checkpoint": ["save_checkpoint"],
    "bench.compare": ["compare"],
    "core.any_loop": ["EWCPlusPlus", "PathIntegral", "RWalk"],
    "core.soap": ["ConvSOAP"],
    "metrics.capacity": ["capacity_metrics"],
    "metrics.logger": ["TidyCSVLogger"],
    "metrics.measures": [
        "average_accuracy",
        "forgetting",
        "intransigence",
        "task_forgetting",
    ],
    "metrics.plugin": ["rwalk_metrics"],
    "metrics.reference": ["reference_accuracies"],
    "plugins.augment": ["random_shift_flip", "random_warp"],
    "plugins.in_memory": ["InMemoryPlugin"],
    "plugins.loss_mask": ["LossMaskPlugin"],
    "plugins.regularisers": ["EWCPlusPlusPlugin", "PathIntegralPlugin", "RWalkPlugin"],
    "replay.buffer": ["PerClassBuffer"],
    "replay.exemplar_replay": ["ExemplarReplayPlugin"],
    "replay.gaussian_replay": ["GaussianReplayPlugin"],
    "replay.selection": [
        "EntropySelectionStrategy",
        "MeanOfFeaturesSelectionStrategy",
        "PlaneDistanceSelectionStrategy",
        "UniformSelectionStrategy",
    ],
    "results.collection": ["load_results"],
    "results.files": ["load_result", "save_result"],
    "results.plots": [
        "plot_capacity",
        "plot_matrix",
        "plot_measures",
        "plot_plane",
        "plot_tasks",
    ],
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_HOMES)

_released_paths.register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> List[str]:
    return [*__all__, "__version__"]
