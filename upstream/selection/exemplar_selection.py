"""The selection rules of Chaudhry et al. (2018, https://arxiv.org/abs/1801.10112).

They run the strategy's model in eval mode, under the evaluation transforms, and leave
no hook or mode behind. Use them with `ParametricBuffer(..., groupby="class")`.
"""

from __future__ import annotations

import torch
from avalanche.models import IncrementalClassifier, MultiHeadClassifier
from avalanche.models.utils import avalanche_forward
from avalanche.training.storage_policy import ExemplarsSelectionStrategy
from torch.nn import functional as F
from torch.utils.data import DataLoader


@torch.no_grad()
def _run_model(strategy, data, layer_name=None):
    """The logits and labels of the samples, and what goes into the named layer."""
    model, logits, labels, features = strategy.model, [], [], []
    modes = [(module, module.training) for module in model.modules()]
    hook = None
    if layer_name is not None:
        hook = model.get_submodule(layer_name).register_forward_pre_hook(
            lambda _, inputs: features.append(inputs[0].flatten(1).cpu())
        )
    try:
        model.eval()
        batches = DataLoader(
            data.eval(),
            strategy.eval_mb_size,
            collate_fn=data.collate_fn,
            generator=torch.Generator(),  # it draws a seed even without shuffling
        )
        for batch in batches:
            x, tasks = batch[0].to(strategy.device), batch[-1].to(strategy.device)
            logits.append(avalanche_forward(model, x, tasks).cpu())
            labels.append(batch[1])
    finally:
        if hook is not None:
            hook.remove()
        for module, mode in modes:
            module.training = mode
    features = torch.cat(features).double() if features else None
    width = max(batch.shape[1] for batch in logits)  # heads may differ in width
    logits = [F.pad(z, (0, width - z.shape[1]), value=-torch.inf) for z in logits]
    return torch.cat(logits).double(), torch.cat(labels), features


def _weight(classifier, task: int) -> torch.Tensor:
    """The weight of a linear layer, or of the one in Avalanche's growing heads."""
    if isinstance(classifier, MultiHeadClassifier):
        classifier = classifier.classifiers[str(int(task))]
    if isinstance(classifier, IncrementalClassifier):
        classifier = classifier.classifier
    return classifier.weight.detach()


def _drawn_order(odds: torch.Tensor) -> list[int]:
    """Draws without replacement: each sample waits a time whose rate is its odds.

    Infinite odds come first and zero odds last, each in random order.
    """
    shuffle = torch.randperm(len(odds))
    waits = torch.empty(len(odds), dtype=torch.float64).exponential_() / odds[shuffle]
    return shuffle[waits.sort(stable=True).indices].tolist()


class EntropySelectionStrategy(ExemplarsSelectionStrategy):
    """Draws samples with odds proportional to the entropy of their softmax."""

    def make_sorted_indices(self, strategy, data) -> list[int]:
        if not len(data):
            return []
        logits, _, _ = _run_model(strategy, data)
        return _drawn_order(torch.special.entr(logits.softmax(1)).sum(1))


class PlaneDistanceSelectionStrategy(ExemplarsSelectionStrategy):
    """Draws samples with odds 1 / d, where d = features . weight[label].

    Samples with d <= 0 are at or beyond the boundary, and come first.
    """

    def __init__(self, classifier_name: str):
        """
        :param classifier_name: the name of the model's last linear layer, or of its
            `IncrementalClassifier` or `MultiHeadClassifier`, as `named_modules` has it.
        """
        self.classifier_name = classifier_name

    def make_sorted_indices(self, strategy, data) -> list[int]:
        if not len(data):
            return []
        _, labels, features = _run_model(strategy, data, self.classifier_name)
        classifier = strategy.model.get_submodule(self.classifier_name)
        tasks = getattr(data, "targets_task_labels", [0] * len(data))
        planes = [_weight(classifier, t)[y] for t, y in zip(tasks, labels.tolist())]
        distances = (features * torch.stack(planes).cpu().double()).sum(1)
        return _drawn_order(torch.where(distances > 0, 1 / distances, torch.inf))


class MeanOfFeaturesSelectionStrategy(ExemplarsSelectionStrategy):
    """Herding on features of unit length, with one matrix-vector product a pick.

    Each pick brings the mean of the chosen features closest to that of all.
    """

    def __init__(self, classifier_name: str, max_picks: int | None = None):
        """
        :param classifier_name: the name of the layer whose input is the feature.
        :param max_picks: ranks only so many, and leaves the others in their order.
            Set it to the most exemplars that the buffer keeps of one class.
        """
        self.classifier_name = classifier_name
        self.max_picks = max_picks

    def make_sorted_indices(self, strategy, data) -> list[int]:
        if not len(data):
            return []
        _, _, features = _run_model(strategy, data, self.classifier_name)
        unit = F.normalize(features, dim=1)
        mean, lengths = unit.mean(0), unit.square().sum(1)
        shortfall, picks = torch.zeros_like(mean), []
        for _ in range(len(unit))[: self.max_picks]:
            # The pick minimises |shortfall - feature|^2, less what they all share.
            shortfall += mean
            picks.append(int((lengths - 2 * unit @ shortfall).argmin()))
            shortfall -= unit[picks[-1]]
            lengths[picks[-1]] = torch.inf
        return picks + lengths.isfinite().nonzero().flatten().tolist()


__all__ = [
    "EntropySelectionStrategy",
    "PlaneDistanceSelectionStrategy",
    "MeanOfFeaturesSelectionStrategy",
]
