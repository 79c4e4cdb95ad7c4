"""iCaRL (Rebuffi et al., 2017), from Avalanche's loss and classifier and our buffer."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, Mapping

import torch
from avalanche.models import NCMClassifier
from avalanche.training.losses import ICaRLLossPlugin
from torch.nn import functional as F


class Distillation(ICaRLLossPlugin):
    """Avalanche's iCaRL loss, with a teacher that has no dropout and can be resumed."""

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self.old_classes:
            self.old_model = deepcopy(strategy.model).eval()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.old_classes += strategy.experience.classes_in_this_experience

    def state_dict(self) -> dict[str, Any]:
        return {"old_classes": list(self.old_classes)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.old_classes = list(state["old_classes"])


@torch.no_grad()
def nearest_mean_classifier(strategy: Any, exemplars: Any) -> NCMClassifier:
    """Predicts the class whose exemplars' mean feature is nearest."""
    rows, split = torch.tensor(list(exemplars.rows)), strategy.split
    extract = strategy.model.eval().features
    features = torch.cat([F.normalize(extract(split.x[r])) for r in rows.split(256)])
    labels = split.y[rows]
    classifier = NCMClassifier(normalize=True)
    classifier.replace_class_means_dict(
        {
            label: F.normalize(features[labels == label].mean(0), dim=0)
            for label in labels.unique().tolist()
        }
    )
    return classifier
