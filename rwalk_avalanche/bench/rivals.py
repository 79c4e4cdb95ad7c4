"""Avalanche's methods, completed to what their authors run, at equal budgets."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import NCMClassifier
from avalanche.training import DER, ER_ACE
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.plugins import GDumbPlugin, LwFPlugin
from avalanche.training.regularization import LearningWithoutForgetting
from avalanche.training.storage_policy import ClassBalancedBuffer, ExemplarsBuffer
from avalanche.training.templates import SupervisedTemplate as Strategy
from avalanche.training.utils import cycle
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from .. import ExemplarReplayPlugin

_COSINE_SCALE = 10  # of ER-ACE's logits, in its authors' code


def _classes_of(strategy: Strategy) -> list[int]:
    return sorted(map(int, strategy.experience.dataset.targets.uniques))


def _last_linear(model: nn.Module, method: str) -> nn.Linear:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if not layers:
        raise ValueError(f"{method} needs a model that ends in a torch.nn.Linear")
    return layers[-1]


# ---------------------------------------------------------------------- LwF


class _DistillationByHead(LearningWithoutForgetting):
    """Sums a loss for each old head, where Avalanche has one softmax over them all."""

    def __init__(self, weight: float) -> None:
        super().__init__(weight)
        self.heads: list[list[int]] = []  # the classes of each

    def _distillation_loss(
        self, out: Tensor, prev_out: Tensor, active_units: Collection[int]
    ) -> Tensor:
        heads = [head for head in self.heads if set(head) <= set(active_units)]
        loss_of = super()._distillation_loss
        losses = [loss_of(out, prev_out, head) for head in heads or [[*active_units]]]
        return torch.stack(losses).sum()


class LwF(LwFPlugin):
    """Learning without Forgetting (Li and Hoiem, 2016), with a teacher in eval mode.

    :param by_task: whether each task's classes have a softmax of their own.
    """

    def __init__(self, weight: float, by_task: bool) -> None:
        super().__init__()
        self.lwf, self.by_task = _DistillationByHead(weight), by_task

    def after_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        super().after_training_exp(strategy, **kwargs)
        self.lwf.prev_model.eval()
        if self.by_task and _classes_of(strategy) not in self.lwf.heads:
            self.lwf.heads.append(_classes_of(strategy))


# ---------------------------------------------------------------------- own buffers


class _Budget:
    """Sizes a buffer to ``per_class`` samples of each class seen so far."""

    def __init__(self, per_class: int) -> None:
        self._per_class = per_class
        self._classes: set[tuple[int, int]] = set()  # as (task label, class)

    def grow(self, buffer: ExemplarsBuffer, strategy: Strategy) -> None:
        """Make room for the classes of the experience that begins."""
        for task in strategy.experience.dataset.targets_task_labels.uniques:
            self._classes.update((task, label) for label in _classes_of(strategy))
        buffer.max_size = self._per_class * len(self._classes)


class _RandomBuffer(ClassBalancedBuffer):
    """Avalanche's buffer, whose ``update`` warns of its deprecation at every call."""

    def __init__(self) -> None:
        super().__init__(max_size=0)  # until a budget sizes it

    def update(self, strategy: Strategy, **kwargs: object) -> None:
        self.post_adapt(strategy, strategy.experience)


def _replay_batch_size(strategy: DER | ER_ACE) -> int:
    """Match the batch of new samples. Avalanche replays none from a smaller buffer."""
    return min(strategy.train_mb_size, max(1, len(strategy.storage_policy.buffer)))


class GDumb(GDumbPlugin):
    """GDumb (Prabhu et al., 2020), with ``per_class`` samples of each class."""

    def __init__(self, per_class: int) -> None:
        super().__init__()
        self.storage_policy, self._budget = _RandomBuffer(), _Budget(per_class)

    def after_train_dataset_adaptation(
        self, strategy: Strategy, **kwargs: object
    ) -> None:
        self._budget.grow(self.storage_policy, strategy)
        super().after_train_dataset_adaptation(strategy, **kwargs)


class DarkReplay(DER):
    """DER++ (Buzzega et al., 2020), with ``per_class`` samples of each class."""

    def __init__(self, *, per_class: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._budget = _Budget(per_class)

    def _before_training_exp(self, **kwargs: object) -> None:
        self._budget.grow(self.storage_policy, self)
        self.batch_size_mem = _replay_batch_size(self)
        super()._before_training_exp(**kwargs)


def _cosine_logits(head: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    features, weights = F.normalize(inputs[0], dim=-1), F.normalize(head.weight)
    return _COSINE_SCALE * F.linear(features, weights)


class AsymmetricReplay(ER_ACE):
    """ER-ACE (Caccia et al., 2022), with its authors' cosine head."""

    def __init__(self, *, per_class: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.storage_policy, self._budget = _RandomBuffer(), _Budget(per_class)

    def _before_training_exp(self, **kwargs: object) -> None:
        self._budget.grow(self.storage_policy, self)
        super()._before_training_exp(**kwargs)  # it stores the new classes
        if self.clock.train_exp_counter:
            buffer, size = self.storage_policy.buffer, _replay_batch_size(self)
            self.replay_loader = cycle(DataLoader(buffer, size, True, drop_last=True))

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        """Give the last layer its cosines. A head that grows has a new one."""
        model = super().model_adaptation(model)
        head = _last_linear(model, "ER-ACE")
        if head is not getattr(self, "_cosine_head", None):
            head.register_forward_hook(_cosine_logits)
            self._cosine_head = head
        return model


# ---------------------------------------------------------------------- iCaRL


class ICaRLLoss(ICaRLLossPlugin):
    """iCaRL's loss (Rebuffi et al., 2017) on the classes seen so far."""

    old_logits: Tensor | None

    def before_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        self._seen = [*self.old_classes, *_classes_of(strategy)]
        if len(set(self._seen)) < len(self._seen):
            raise ValueError("iCaRL needs new classes in each task")
        if self.old_classes:
            self.old_model = deepcopy(strategy.model).eval()

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        targets = F.one_hot(labels.long(), logits.shape[1]).to(logits)
        teacher, self.old_logits = self.old_logits, None
        if teacher is not None:
            targets[:, self.old_classes] = teacher[:, self.old_classes].sigmoid()
        seen = self._seen
        return F.binary_cross_entropy_with_logits(logits[:, seen], targets[:, seen])

    def after_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        self.old_classes += _classes_of(strategy)

    def state_dict(self) -> dict[str, list[int]]:
        """Give the classes so far. The teacher is the model as a task begins."""
        return {"old_classes": list(self.old_classes)}

    def load_state_dict(self, state: Mapping[str, list[int]]) -> None:
        """Restore what :meth:`state_dict` returned."""
        self.old_classes = list(state["old_classes"])


class NearestMean(SupervisedPlugin):
    """Predicts the class whose exemplars' mean feature is nearest, as iCaRL does.

    :ivar except_on: the name of a stream on which the model's own outputs stand.
    """

    except_on = ""

    def __init__(self, replay: ExemplarReplayPlugin) -> None:
        super().__init__()
        self._replay = replay
        self._classifier: NCMClassifier | None = None

    @torch.no_grad()
    def after_training(self, strategy: Strategy, **kwargs: object) -> None:
        exemplars = DataLoader(self._replay.storage_policy.buffer.eval(), 256)
        strategy.model.eval()
        batches = [(self._features(strategy, x), y) for x, y, *_ in exemplars]
        features, labels = (
            torch.cat(part).to(strategy.device) for part in zip(*batches)
        )
        features = F.normalize(features)
        means = {
            label: F.normalize(features[labels == label].mean(0), dim=0)
            for label in labels.unique().tolist()
        }
        self._classifier = NCMClassifier(normalize=True)
        self._classifier.replace_class_means_dict(means)

    def after_eval_forward(self, strategy: Strategy, **kwargs: object) -> None:
        if (
            self._classifier
            and strategy.experience.origin_stream.name != self.except_on
        ):
            features = self._features(strategy, strategy.mb_x)
            strategy.mb_output = self._classifier(features)

    @staticmethod
    def _features(strategy: Strategy, x: Tensor) -> Tensor:
        """Run the model, and take the input of its last layer."""
        seen: list[Tensor] = []
        head = _last_linear(strategy.model, "iCaRL")
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            strategy.model(x.to(strategy.device))
        return seen[-1].float()
