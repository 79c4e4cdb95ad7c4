"""Mixing stored exemplars into training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from avalanche.training.storage_policy import ExemplarsSelectionStrategy

from ..._avalanche.callback_order import runs_first
from ..._avalanche.experiences import (
    Experience,
    is_online,
    is_part_of_task,
    whole_task,
)
from ..._avalanche.loaders import is_stock_balanced, use_plain_loader
from ..._avalanche.strategies import Strategy, from_main_process
from ..._base.checks import Setting, check_repeats
from ..._base.labels import TaskClass
from ..._stored.pickles import public
from ..._stored.states import State, format_header, upgraded
from ...replay.store import automatic_repeats
from ..labels import classes_needed_by
from .buffer import PerClassBuffer
from .mixing import ClassMixer, Counts


@public
class ExemplarReplayPlugin(ClassMixer):
    """Stores exemplars of each class, and pools them with each later experience.

    With n_c samples of class c in the pool, ``mixing`` says how the training loss makes
    up for the old classes being few:

    - ``"logit-adjusted"`` adds log n_c to logit c (Menon et al., 2021). A class that
      is still to come is in the loss only for samples on which it would be predicted.
      It needs ``CrossEntropyLoss`` or ``NLLLoss``.
    - ``"weighted"`` multiplies each sample's loss by max n / n_y. It is closest to the
      RWalk paper, and needs a ``torch.nn`` loss with a ``reduction``.
    - ``"pooled"`` does nothing.

    n_c is what the loader really gives, so a balanced sampler is not corrected again.
    Under a criterion with class weights, it is the share of the class that is left.
    ``strategy.mb_output`` always holds the unadjusted logits.

    :param per_class: the number of exemplars of each class.
    :param selection: ``"mof"``, ``"uniform"``, ``"entropy"``, ``"plane"``, or an
        ``ExemplarsSelectionStrategy``.
    :param mixing: see above.
    :param repeats: how many times each exemplar is in the pool. ``"auto"`` is the
        square root of the ratio of a class's new samples to its exemplars.

    Example::

        replay = ExemplarReplayPlugin(10)
        strategy = make_strategy(plugins=[RWalkPlugin(), replay])
        strategy.train(benchmark.train_stream)
        print(len(replay.storage_policy.buffer))
    """

    _pickle_kind = "exemplar replay"
    repeats = Setting(check_repeats)

    def __init__(
        self,
        per_class: int = 10,
        selection: str | ExemplarsSelectionStrategy = "mof",
        mixing: str = "logit-adjusted",
        *,
        repeats: int | str = "auto",
    ) -> None:
        super().__init__(mixing)
        self.repeats = repeats
        self.storage_policy = PerClassBuffer(per_class, selection=selection)
        self._task_counts: Counts = {}  # of the task that is training

    @runs_first
    def before_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Pool the exemplars with the experience's data."""
        experience, data = strategy.experience, strategy.adapted_dataset
        self.storage_policy._restore_transforms([experience], trusted=False)
        if self._begins_task or not self._task_counts:
            task = (
                whole_task(experience).dataset if is_part_of_task(experience) else data
            )
            self._task_counts = Counter(classes_needed_by(self, strategy, task))
        groups = self.storage_policy._store.groups.items()
        stored = {key: len(group.exemplars) for key, group in groups if group.exemplars}
        counts: Any = Counter(self._task_counts)
        if stored and len(data):
            memory, repeats = self._memory(experience, len(data), self._repeats(stored))
            counts.update({key: repeats * count for key, count in stored.items()})
            strategy.adapted_dataset = data.concat(memory.train()).train()
            if is_stock_balanced(strategy.dataloader):  # it would oversample tasks
                use_plain_loader(strategy)
            else:
                strategy.make_train_dataloader(**kwargs)
        self._has_counted_draws = False
        self._set_counts(strategy, counts)

    def _with_replayed(self, counts: Counts) -> Counts:
        return counts  # the loader has the exemplars

    def _original_sizes(self) -> Counts:
        groups = self.storage_policy._store.groups.items()
        return Counter({k: group.seen for k, group in groups}) + Counter(
            self._task_counts
        )

    def _repeats(self, stored: Mapping[TaskClass, int]) -> int:
        if not isinstance(self.repeats, str):
            return self.repeats
        return automatic_repeats(self._task_counts.values(), stored.values())

    def _memory(
        self, experience: Experience, new_samples: int, repeats: int
    ) -> tuple[Any, float]:
        """Give the exemplars to pool, and how often each comes in the whole task.

        An online part gets a random few, at most as many as it has samples.
        """
        buffer = self.storage_policy
        if not is_online(experience):
            return buffer.buffer.subset([*range(len(buffer.buffer))] * repeats), repeats
        exemplars = buffer._store.exemplars()
        count = min(new_samples, len(exemplars) * repeats)
        draws = torch.randperm(len(exemplars) * repeats)[:count] % len(exemplars)
        drawn = [
            exemplars[index] for index in from_main_process(draws.sort()[0].tolist())
        ]
        parts = sum(self._task_counts.values()) / new_samples
        return buffer._as_dataset(drawn), parts * count / len(exemplars)

    def _remember(self, strategy: Strategy) -> None:
        self.storage_policy.post_adapt(strategy, whole_task(strategy.experience))

    def _contents(self) -> Any:
        return self.storage_policy._contents()

    def _set_contents(self, contents: tuple[object, ...]) -> None:
        self.storage_policy._set_contents(contents)

    def state_dict(self) -> State:
        """Give the exemplars, as tensors and plain values."""
        return {
            **format_header("ExemplarReplayPlugin"),
            "buffer": self.storage_policy.state_dict(),
            "chunks_seen": self._chunks_seen,
        }

    def load_state_dict(
        self, state: State, stream: Iterable[Experience] | None = None
    ) -> None:
        """Restore what :meth:`state_dict` returned.

        :param stream: the training stream, from which exemplars get their transforms
            back. Without it, they get them when training goes on.
        """
        state = upgraded(state, "ExemplarReplayPlugin")
        self.storage_policy.load_state_dict(state["buffer"], stream)
        self._chunks_seen, self._task_counts = state["chunks_seen"], {}
