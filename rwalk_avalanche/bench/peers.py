"""What Avalanche's own methods need to run under the runner's protocol."""

from __future__ import annotations

from typing import Any, Iterable

from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import RWalkPlugin
from avalanche.training.templates import SupervisedTemplate

from .._avalanche.strategies import criterion_of, install_criterion, installed_criterion


class GrowingMemory(SupervisedPlugin):
    """Sizes their buffers to ``per_class`` samples of each class seen so far.

    It also sizes their batch of stored samples: as large as the batch of new ones, or
    the whole buffer while that is smaller. With a larger one they replay nothing.
    """

    def __init__(self, per_class: int, stream: Iterable[Any]) -> None:
        super().__init__()
        self.sizes, classes = [], set()
        for experience in stream:
            task = experience.task_labels[0]
            classes |= {(task, c) for c in experience.classes_in_this_experience}
            self.sizes.append(per_class * len(classes))

    def before_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        owners = [strategy, *strategy.plugins]
        (policy,) = (o.storage_policy for o in owners if hasattr(o, "storage_policy"))
        policy.max_size = self.sizes[strategy.clock.train_exp_counter]
        if hasattr(strategy, "batch_size_mem"):
            stored = max(1, len(policy.buffer))
            strategy.batch_size_mem = min(strategy.train_mb_size, stored)


class BuiltInRWalk(RWalkPlugin):
    """Avalanche's RWalk, whose extra pass has the plain loss, as in all stored rows."""

    def before_training_iteration(
        self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any
    ) -> None:
        shaped = installed_criterion(strategy)
        install_criterion(strategy, criterion_of(strategy))
        super().before_training_iteration(strategy, *args, **kwargs)
        install_criterion(strategy, shaped)
