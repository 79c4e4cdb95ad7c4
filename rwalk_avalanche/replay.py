"""Mixing stored exemplars into training."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, Mapping

import torch
from avalanche.benchmarks.utils.data_loader import (
    SingleDatasetDataLoader,
    TaskBalancedDataLoader,
)
from torch import Tensor

from .checks import check_choice, check_count, check_stamp, stamp
from .experiences import Pair, count_part, ends_task, pairs, whole_task
from .shaping import (
    LossShaper,
    by_head,
    has_sample_losses,
    head_of,
    is_cross_entropy,
    table,
)
from .storage import PerClassBuffer

MIXINGS = ("logit-adjusted", "weighted", "pooled")


class ExemplarReplayPlugin(LossShaper):
    """Stores exemplars of each class, and pools them with each later experience.

    With n_c samples of class c in the pool, ``mixing`` says how the training loss makes
    up for the old classes being few:

    - ``"logit-adjusted"`` adds log n_c to logit c (Menon et al., 2021), which also
      takes out the classes that the pool lacks. It needs ``CrossEntropyLoss``.
    - ``"weighted"`` multiplies each sample's loss by max n / n_y. It is closest to the
      RWalk paper, and needs a ``torch.nn`` loss with a ``reduction``.
    - ``"pooled"`` does nothing.

    ``strategy.mb_output`` always holds the unadjusted logits.

    :param per_class: the number of exemplars of each class.
    :param selection: ``"mof"``, ``"uniform"``, ``"entropy"``, ``"plane"``, or an
        ``ExemplarsSelectionStrategy``.
    :param mixing: see above.
    :param repeats: how many times each exemplar is in the pool. With augmentation, more
        than once helps when exemplars are a tiny part of it.

    Example::

        replay = ExemplarReplayPlugin(10)
        strategy = make_strategy(plugins=[RWalkPlugin(), replay])
        strategy.train(benchmark.train_stream)
        print(len(replay.storage_policy.buffer))
    """

    def __init__(
        self,
        per_class: int = 10,
        selection: Any = "mof",
        mixing: str = "logit-adjusted",
        *,
        repeats: int = 1,
    ) -> None:
        super().__init__()
        self.mixing = check_choice("mixing", mixing, MIXINGS)
        self.repeats = check_count("repeats", repeats, low=1)
        self.storage_policy = PerClassBuffer(per_class, selection=selection)
        self._parts = 0
        self._counts: dict[Pair, int] = {}  # by (head, label), of the pool
        self._table: Tensor | None = None

    def before_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        criterion = strategy._criterion
        if self.mixing == "logit-adjusted" and not is_cross_entropy(criterion):
            needed = "torch.nn.CrossEntropyLoss"
        elif self.mixing == "weighted" and not has_sample_losses(criterion):
            needed = "a torch.nn loss whose reduction is 'mean' or 'sum'"
        else:
            return
        raise ValueError(
            f"mixing={self.mixing!r} needs {needed} as the criterion, got "
            f"{criterion!r}; mixing='pooled' works with any"
        )

    def _first_before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._parts = count_part(strategy.experience, self._parts)
        self.storage_policy._restore_transforms(strategy.experience)
        memory = self.storage_policy.buffer
        if len(memory) and len(strategy.adapted_dataset):
            memory = memory.subset([*range(len(memory))] * self.repeats)
            pool = strategy.adapted_dataset.concat(memory.train()).train()
            strategy.adapted_dataset, loader = pool, strategy.dataloader
            if isinstance(loader, TaskBalancedDataLoader):  # it would oversample tasks
                strategy.dataloader = SingleDatasetDataLoader(
                    pool, strategy.train_mb_size, **loader.loader_kwargs
                )
            else:
                strategy.make_train_dataloader(**kwargs)
        if self._shapes_loss():
            self._counts = Counter(
                by_head(pairs(strategy.adapted_dataset), strategy.model)
            )
            self._table = None

    def _first_after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if ends_task(strategy.experience, self._parts):
            self.storage_policy.post_adapt(strategy, whole_task(strategy.experience))

    def _shapes_loss(self) -> bool:
        return self.mixing != "pooled"

    def _lookup(self, logits: Tensor) -> Tensor:
        """The offset, or the weight, of each (head, label)."""
        known = self._table
        if known is None or known.shape[1] != logits.shape[1]:
            if self.mixing == "weighted":
                top = max(self._counts.values())
                known = table(
                    {k: top / n for k, n in self._counts.items()}, 1.0, logits
                )
            else:
                offsets = {key: math.log(n) for key, n in self._counts.items()}
                known = table(offsets, -math.inf, logits)
        self._table = known.to(logits.device)
        return self._table

    def _offset(self, strategy: Any, logits: Tensor, y: Tensor) -> Tensor | None:
        if self.mixing != "logit-adjusted" or not self._counts:
            return None
        known = self._lookup(logits)
        offset = known[head_of(strategy, known)]
        # A label that the pool lacks, which another plugin may add, counts once.
        own = torch.arange(logits.shape[1], device=y.device) == y[:, None]
        return torch.where(own, offset.clamp(min=0), offset)

    def _weights(self, strategy: Any, logits: Tensor, y: Tensor) -> Tensor | None:
        if self.mixing != "weighted":
            return None
        known = self._lookup(logits)
        return known[head_of(strategy, known), y.clamp(min=0)]

    def state_dict(self) -> dict[str, Any]:
        """The exemplars, as tensors and plain values."""
        return {
            **stamp("ExemplarReplayPlugin"),
            "buffer": self.storage_policy.state_dict(),
            "parts": self._parts,
        }

    def load_state_dict(self, state: Mapping[str, Any], stream: Any = None) -> None:
        """Restore what :meth:`state_dict` returned.

        :param stream: the training stream, from which exemplars get their transforms
            back. Without it, they get them when training goes on.
        """
        check_stamp(state, "ExemplarReplayPlugin")
        self.storage_policy.load_state_dict(state["buffer"], stream)
        self._parts = state["parts"]
