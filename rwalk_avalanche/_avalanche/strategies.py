"""What the plugins read from strategies and from Avalanche's models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

import torch
from avalanche.distributed import DistributedHelper
from avalanche.models import DynamicModule, MultiTaskModule
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from ..core.parameters import unwrap

if TYPE_CHECKING:
    from typing import TypeAlias

Strategy: TypeAlias = SupervisedTemplate


def is_multi_task(model: nn.Module) -> bool:
    """Whether the model takes task labels and has a head for each."""
    return isinstance(unwrap(model), MultiTaskModule)


def growing_parameters(model: nn.Module) -> set[int]:
    """The ``id`` of each parameter that Avalanche enlarges for new classes."""
    return {
        id(parameter)
        for module in model.modules()
        if isinstance(module, DynamicModule) and not isinstance(module, MultiTaskModule)
        for parameter in module.parameters()
    }


def device_of(strategy: Strategy) -> torch.device:
    """Where the model is. An ``Agent`` has no ``device`` of its own."""
    return next(strategy.model.parameters()).device


def criterion_of(strategy: Strategy) -> Any:
    """The criterion that the user gave, even while a plugin stands in for it."""
    criterion = installed_criterion(strategy)
    return getattr(criterion, "stands_in_for", criterion)


def installed_criterion(strategy: Strategy) -> Any:
    """The criterion that the strategy and its plugins call now."""
    return getattr(strategy, "_criterion", None)


def install_criterion(strategy: Strategy, criterion: Any) -> None:
    """Make the strategy and its plugins call ``criterion``."""
    strategy._criterion = criterion


def overrides(strategy: Strategy, method: str) -> bool:
    """Whether the strategy has its own version of one of the template's methods."""
    own = getattr(strategy, method, None)
    stock = getattr(SupervisedTemplate, method)
    return own is not None and getattr(own, "__func__", own) is not stock


def is_stopping(strategy: Strategy) -> bool:
    """Whether ``stop_training`` has been called."""
    return strategy._stop_training


def from_main_process(indices: Sequence[int]) -> list[int]:
    """The main process's ``indices``, so that all ranks make the same choice."""
    # Not DistributedHelper's collectives, which copy to the CPU without waiting.
    box = [[int(index) for index in indices]]
    if DistributedHelper.is_distributed:
        torch.distributed.broadcast_object_list(box)
    return box[0]


def from_all_ranks(value: Any) -> list[Any]:
    """Each rank's ``value``."""
    values = [value] * DistributedHelper.world_size
    if DistributedHelper.is_distributed:
        torch.distributed.all_gather_object(values, value)
    return values
