"""What the replay plugins share: when they remember, and how they mix classes."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..._avalanche.callback_order import runs_first
from ..._avalanche.experiences import is_online
from ..._avalanche.loaders import behind_stand_ins, serves_only
from ..._avalanche.strategies import Strategy, criterion_of
from ..._base.checks import Setting, check_choice
from ..._base.checksums import weights_checksum
from ..._base.labels import Heads, TaskClass, is_cross_entropy
from ..._stored.pickles import Attributes, VersionedPickle
from ...replay.class_offsets import ClassBalance
from ..labels import by_head, classes_drawn
from ..loss_shaping import LossShaper, has_sample_losses, is_likelihood_loss

Counts = Mapping[TaskClass, float]
MIXINGS = ("logit-adjusted", "weighted", "pooled")


class ClassMixer(VersionedPickle, LossShaper):
    """Remembers each task, and makes up in the loss for how often each class trains."""

    mixing = Setting(check_choice, MIXINGS)
    _remembered_with: Any = None  # the weights, and the contents before that
    _has_counted_draws = False  # of this experience's loader

    def __init__(self, mixing: str) -> None:
        super().__init__()
        self.mixing = mixing
        self._balance = ClassBalance({})

    @abstractmethod
    def _with_replayed(self, counts: Counts) -> Counts:
        """Add the class counts of what this puts in a batch to the loader's."""

    @abstractmethod
    def _original_sizes(self) -> Counts:
        """Count each class's samples in the tasks so far, with the current one."""

    @abstractmethod
    def _remember(self, strategy: Strategy) -> None:
        """Add the task that has just ended to the contents."""

    @abstractmethod
    def _contents(self) -> Any:
        """Give all that remembering a task replaces."""

    @abstractmethod
    def _set_contents(self, contents: tuple[object, ...]) -> None:
        """Go back to what :meth:`_contents` returned."""

    @runs_first
    def before_training_epoch(self, strategy: Strategy, **kwargs: object) -> None:
        """Count what a loader with a sampling of its own really gives."""
        if self._has_counted_draws or not self._shapes_loss():
            return
        self._has_counted_draws, loader = True, behind_stand_ins(strategy.dataloader)
        if is_online(strategy.experience) or serves_only(
            loader, strategy.adapted_dataset
        ):
            return
        if drawn := classes_drawn(strategy, loader):
            # A class that this epoch has missed may come in the next.
            self._set_counts(strategy, {key: n or 0.5 for key, n in drawn.items()})

    @runs_first
    def after_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Remember the task, if it ends here."""
        self._wrap_criterion(strategy)
        if self._ends_task(strategy):
            contents = self._contents()
            self._remember(strategy)
            self._remembered_with = weights_checksum(strategy.model), contents

    def _experience_ended(self, strategy: Strategy) -> None:
        """Remember the task again if another plugin has changed the weights since."""
        super()._experience_ended(strategy)
        earlier, self._remembered_with = self._remembered_with, None
        if earlier and earlier[0] != weights_checksum(strategy.model):
            self._set_contents(earlier[1])
            self._remember(strategy)

    def before_training(self, strategy: Strategy, **kwargs: object) -> None:
        """Refuse a criterion that the mixing does not work with."""
        criterion = criterion_of(strategy)
        has_softmax = is_cross_entropy(criterion) or is_likelihood_loss(criterion)
        if self.mixing == "logit-adjusted" and not has_softmax:
            needed = "class labels, and torch.nn.CrossEntropyLoss or NLLLoss"
        elif self.mixing == "weighted" and not has_sample_losses(criterion):
            needed = "a torch.nn loss whose reduction is 'mean' or 'sum'"
        else:
            return
        raise ValueError(
            f"mixing={self.mixing!r} needs {needed} as the criterion, got "
            f"{criterion!r}; mixing='pooled' works with any"
        )

    def _shapes_loss(self) -> bool:
        return self.mixing != "pooled"

    def _set_counts(self, strategy: Strategy, from_loader: Counts) -> None:
        """Say how many samples of each (task, label) the loader gives.

        A criterion with class weights says itself what each class should weigh. Then
        only the loss of samples is made up for, as if all were still there.
        """
        counts = _summed_by_head(self._with_replayed(from_loader), strategy.model)
        sizes = _summed_by_head(self._original_sizes(), strategy.model)
        if _has_class_weights(criterion_of(strategy)):
            counts = {key: n / (sizes.get(key) or n) for key, n in counts.items()}
        self._balance = ClassBalance(counts, learnt=sizes)
        self._wrap_criterion(strategy)

    def _offset(
        self, logits: Tensor, heads: Heads, y: Tensor, in_loss: bool
    ) -> Tensor | None:
        if self.mixing != "logit-adjusted" or not self._balance.counts:
            return None
        return self._balance.offsets(logits, heads, y, in_loss)

    def _weights(self, logits: Tensor, heads: Heads, y: Tensor) -> Tensor | None:
        if self.mixing != "weighted":
            return None
        return self._balance.weights(logits, heads, y)

    def _helpers_as_data(self) -> Attributes:
        return {
            "_balance": {
                "counts": self._balance.counts,
                "learnt": self._balance.learnt,
            },
            "_remembered_with": None,
        }

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        return {"_balance": ClassBalance(**pickled["_balance"])}


def _summed_by_head(counts: Counts, model: nn.Module) -> Counts:
    summed: Any = Counter()
    for key, count in zip(by_head(counts, model), counts.values()):
        summed[key] += count
    return summed


def _has_class_weights(criterion: Any) -> bool:
    has_classes = isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss))
    return has_classes and criterion.weight is not None and bool(criterion.weight.std())
