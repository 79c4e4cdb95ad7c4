"""What the plugins read from strategies and from Avalanche's models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.distributed import DistributedHelper
from avalanche.models import DynamicModule, MultiTaskModule, avalanche_forward
from avalanche.training.supervised import JointTraining
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from .._base import ranks
from .._base.labels import Heads
from .._base.no_trace import own_randomness
from .._base.parameters import unwrap
from .._base.types import Batch, Criterion, Output, Targets

if TYPE_CHECKING:
    from typing import TypeAlias

Strategy: TypeAlias = SupervisedTemplate


def is_multi_task(model: nn.Module) -> bool:
    """Tell whether the model takes task labels and has a head for each."""
    return isinstance(unwrap(model), MultiTaskModule)


def growing_parameters(model: nn.Module) -> set[int]:
    """Give the ``id`` of each parameter that Avalanche enlarges for new classes."""
    return {
        id(parameter)
        for module in model.modules()
        if isinstance(module, DynamicModule) and not isinstance(module, MultiTaskModule)
        for parameter in module.parameters()
    }


def device_of(strategy: Strategy) -> torch.device:
    """Find where the model is. An ``Agent`` has no ``device`` of its own."""
    return next(strategy.model.parameters()).device


def buffers_of(strategy: Strategy) -> list[AvalancheDataset]:
    """List the datasets of stored samples that the strategy and its plugins have."""
    policies = (
        getattr(owner, "storage_policy", None)
        for owner in (strategy, *strategy.plugins)
    )
    return [policy.buffer for policy in policies if policy is not None]


def criterion_of(strategy: Strategy) -> Criterion:
    """Give the user's criterion, even while a plugin stands in for it."""
    criterion = installed_criterion(strategy)
    return getattr(criterion, "stands_in_for", criterion)


def installed_criterion(strategy: Strategy) -> Any:
    """Give the criterion that the strategy and its plugins call now."""
    return getattr(strategy, "_criterion", None)


def install_criterion(strategy: Strategy, criterion: Criterion) -> None:
    """Make the strategy and its plugins call ``criterion``."""
    strategy._criterion = criterion


def overrides(strategy: Strategy, method: str) -> bool:
    """Tell whether the strategy has replaced one of the template's methods."""
    current = getattr(strategy, method, None)
    stock = getattr(SupervisedTemplate, method)
    return current is not None and getattr(current, "__func__", current) is not stock


def is_template_loop(strategy: Strategy) -> bool:
    """Tell whether ``train`` goes through the template's ``_train_exp``."""
    return hasattr(strategy, "_train_exp") and not isinstance(strategy, JointTraining)


@contextmanager
def restored_afterwards(strategy: Strategy) -> Iterator[None]:
    """Let the block set the strategy's model, batch, output and criterion."""
    names = "model", "mbatch", "mb_output", "_criterion"
    before = {name: vars(strategy)[name] for name in names if name in vars(strategy)}
    try:
        with own_randomness():
            yield
    finally:
        for name in names:
            vars(strategy).pop(name, None)
        vars(strategy).update(before)


def set_batch(strategy: Strategy, batch: Batch) -> Batch:
    """Make this ``strategy.mbatch``, on the device, and return it."""
    strategy.mbatch = batch
    if hasattr(strategy, "_unpack_minibatch"):
        strategy._unpack_minibatch()
    else:
        strategy.mbatch = [part.to(device_of(strategy)) for part in batch]
    return strategy.mbatch


def has_stock_batches(strategy: Strategy) -> bool:
    """Tell whether the strategy's targets are a batch's second part, unchanged."""
    stock = SupervisedTemplate.mb_y
    has_own_targets = getattr(type(strategy), "mb_y", stock) is not stock
    return not has_own_targets and not overrides(strategy, "_unpack_minibatch")


def targets_of_batch(strategy: Strategy) -> Targets:
    """Give the targets of ``strategy.mbatch``."""
    return strategy.mb_y if hasattr(type(strategy), "mb_y") else strategy.mbatch[1]


def heads_of_batch(strategy: Strategy) -> Heads:
    """Give the task labels of ``strategy.mbatch``, or 0 for a model with one head."""
    if not is_multi_task(strategy.model):
        return 0
    has_own = hasattr(type(strategy), "mb_task_id")
    return strategy.mb_task_id if has_own else strategy.mbatch[-1]


def run_model(strategy: Strategy) -> Output:
    """Run the model on ``strategy.mbatch``, through any custom ``forward``.

    The stock ``forward`` is passed over: between experiences it omits task labels.
    """
    if overrides(strategy, "forward"):
        return strategy.forward()
    x = strategy.mb_x if hasattr(type(strategy), "mb_x") else strategy.mbatch[0]
    return avalanche_forward(strategy.model, x, heads_of_batch(strategy))


def from_main_process(indices: Sequence[int]) -> list[int]:
    """Give the main process's ``indices``, so that all ranks choose alike."""
    # Not DistributedHelper's collectives, which copy to the CPU without waiting.
    box = [[int(index) for index in indices]]
    if DistributedHelper.is_distributed:
        torch.distributed.broadcast_object_list(box)
    return box[0]


def from_all_ranks(value: object) -> list[Any]:
    """Gather each rank's ``value``."""
    return ranks.gather(value) if DistributedHelper.is_distributed else [value]
