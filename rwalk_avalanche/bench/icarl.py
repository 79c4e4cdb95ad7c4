"""iCaRL (Rebuffi et al., 2017), from Avalanche's loss and classifier and our buffer."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import NCMClassifier
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import default_collate

from .. import ExemplarReplayPlugin


class Distillation(ICaRLLossPlugin):
    """Avalanche's iCaRL loss on the classes seen so far, with a steady teacher."""

    old_logits: Tensor | None

    def before_training_exp(
        self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any
    ) -> None:
        self._seen = [
            *self.old_classes,
            *strategy.experience.classes_in_this_experience,
        ]
        if self.old_classes:
            self.old_model = deepcopy(strategy.model).eval()

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        targets = F.one_hot(labels.long(), logits.shape[1]).to(logits)
        teacher, self.old_logits = self.old_logits, None
        if teacher is not None:
            targets[:, self.old_classes] = teacher[:, self.old_classes].sigmoid()
        seen = self._seen
        return F.binary_cross_entropy_with_logits(logits[:, seen], targets[:, seen])

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.old_classes += strategy.experience.classes_in_this_experience

    def state_dict(self) -> dict[str, Any]:
        return {"old_classes": list(self.old_classes)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.old_classes = list(state["old_classes"])


class NearestMean(SupervisedPlugin):
    """On the stream ``means``, predicts the class whose exemplars' mean is nearest."""

    def __init__(self, replay: ExemplarReplayPlugin) -> None:
        super().__init__()
        self.replay = replay

    @torch.no_grad()
    def after_training(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        exemplars = list(self.replay.storage_policy.buffer)
        x, labels, _ = (part.to(strategy.device) for part in default_collate(exemplars))
        extract = strategy.model.eval().features
        features = torch.cat([F.normalize(extract(part)) for part in x.split(256)])
        self.classifier = NCMClassifier(normalize=True)
        self.classifier.replace_class_means_dict(
            {
                label: F.normalize(features[labels == label].mean(0), dim=0)
                for label in labels.unique().tolist()
            }
        )

    def after_eval_forward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if strategy.experience.origin_stream.name == "means":
            strategy.mb_output = self.classifier(strategy.model.features(strategy.mb_x))
