"""Extra passes over a dataset that leave the model and the strategy as they were."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Sequence

from avalanche.models import avalanche_forward
from torch import Tensor, nn
from torch.utils.data import default_collate

from ..core.no_trace import evaluation_mode, own_randomness
from .datasets import attribute_values
from .loaders import collate_for
from .strategies import Strategy, device_of, is_multi_task, overrides

_DEFAULT_BATCH_SIZE = 256  # for an Agent, which has no batch size


@contextmanager
def borrowed(strategy: Strategy) -> Iterator[None]:
    """Lets the block set the strategy's model, batch, output and criterion."""
    names = "model", "mbatch", "mb_output", "_criterion"
    before = {name: vars(strategy)[name] for name in names if name in vars(strategy)}
    try:
        with own_randomness():
            yield
    finally:
        for name in names:
            vars(strategy).pop(name, None)
        vars(strategy).update(before)


@contextmanager
def evaluating(strategy: Strategy) -> Iterator[nn.Module]:
    """Gives the strategy its bare model in eval mode, for the length of the block."""
    with borrowed(strategy), evaluation_mode(strategy.model) as model:
        vars(strategy)["model"] = model  # on setattr, an Agent registers it once more
        yield model


class BatchReader:
    """Loads chosen samples, under evaluation transforms, as the strategy would.

    :param from_memory: whether to use a plugin that keeps the decoded samples.
    """

    def __init__(self, strategy: Strategy, data: Any, from_memory: bool = True) -> None:
        self._strategy, self._data = strategy, data.eval()
        self._collate = collate_for(strategy, self._data)
        self.stackable = self._collate is default_collate
        self._decoded = None
        if from_memory and self.stackable and len(data):
            for plugin in getattr(strategy, "plugins", ()):
                if hasattr(plugin, "_decode_for_pass"):
                    self._decoded = plugin._decode_for_pass(strategy, self._data)

    def chunks(self) -> list[list[int]]:
        """All indices, in batches. A multi-task model gets one task a batch."""
        strategy, count = self._strategy, len(self._data)
        sizes = [getattr(strategy, k, None) for k in ("eval_mb_size", "train_mb_size")]
        size = max(filter(None, sizes), default=_DEFAULT_BATCH_SIZE)
        tasks = (
            task_labels(self._data) if is_multi_task(strategy.model) else [0] * count
        )
        return [
            indices[start : start + size]
            for indices in group_indices(tasks).values()
            for start in range(0, len(indices), size)
        ]

    def load(self, indices: Sequence[int]) -> Any:
        """Make these samples ``strategy.mbatch``, on the device, and return it."""
        strategy = self._strategy
        if self._decoded is None:
            strategy.mbatch = self._collate([self._data[index] for index in indices])
        else:
            strategy.mbatch = self._decoded.batch(indices)
        if hasattr(strategy, "_unpack_minibatch"):
            strategy._unpack_minibatch()
        else:
            strategy.mbatch = [part.to(device_of(strategy)) for part in strategy.mbatch]
        return strategy.mbatch


def batch_targets(strategy: Strategy) -> Any:
    """The targets of ``strategy.mbatch``."""
    return strategy.mb_y if hasattr(type(strategy), "mb_y") else strategy.mbatch[1]


def predict(strategy: Strategy) -> Tensor:
    """The output for ``strategy.mbatch``, through a custom ``forward`` if there is one.

    The stock ``forward`` is passed over: between experiences it omits task labels.
    """
    if overrides(strategy, "forward"):
        return strategy.forward()
    x = strategy.mb_x if hasattr(type(strategy), "mb_x") else strategy.mbatch[0]
    if not is_multi_task(strategy.model):
        return strategy.model(x)
    has_own = hasattr(type(strategy), "mb_task_id")
    tasks = strategy.mb_task_id if has_own else strategy.mbatch[-1]
    return avalanche_forward(strategy.model, x, tasks)


def task_labels(data: Any) -> list[int]:
    """Each sample's task label, or zeros if the dataset has none."""
    if not hasattr(data, "targets_task_labels"):
        return [0] * len(data)
    return [int(task) for task in attribute_values(data.targets_task_labels)]


def group_indices(keys: Sequence[Any]) -> dict[Any, list[int]]:
    """The positions of each distinct key, by sorted key."""
    groups: dict[Any, list[int]] = {key: [] for key in sorted(set(keys))}
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups
