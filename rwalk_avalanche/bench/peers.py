"""What Avalanche's own methods need to run under the runner's protocol."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training import ER_ACE
from avalanche.training.plugins import LwFPlugin
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.utils import cycle
from torch.utils.data import DataLoader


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
            strategy.batch_size_mem = _replay_batch(strategy)

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        """ER-ACE has just stored the new classes, and so can fill a larger batch."""
        if isinstance(strategy, ER_ACE) and strategy.replay_loader is not None:
            size = strategy.batch_size_mem = _replay_batch(strategy)
            buffer = strategy.storage_policy.buffer
            strategy.replay_loader = cycle(
                DataLoader(buffer, size, True, drop_last=True)
            )


def _replay_batch(strategy: Any) -> int:
    return min(strategy.train_mb_size, max(1, len(strategy.storage_policy.buffer)))


class SteadyLwF(LwFPlugin):
    """Avalanche's LwF, whose teacher has no dropout, and keeps its statistics."""

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        self.lwf.prev_model.eval()
