"""The distance of samples from their class's plane, with any number of heads."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.samples import Samples
from .features import Observation, has_matrix, observe


class _Call(NamedTuple):
    """One run of a layer that has a weight matrix."""

    weight: Tensor
    inputs: Tensor
    output: Tensor  # a leaf of the graph


def plane_distances(samples: Samples, layer_name: str | None) -> Tensor:
    """Compute d = φ(x)ᵀw_y of each sample, where w_y is the row that gives logit y."""
    calls: list[_Call] = []

    def cut_graph(module: Any, args: Any, output: Any) -> Tensor | None:
        if not args or not isinstance(output, Tensor):
            return None
        leaf = output.detach().requires_grad_()
        calls.append(_Call(module.weight, args[0].detach(), leaf))
        return leaf.clone()  # an operation in place may follow

    def read(seen: Observation) -> Tensor:
        if not calls:
            raise ValueError("plane distance needs a model with a linear classifier")
        heads, places = _heads(seen, calls[:])
        calls.clear()
        return _distances(seen, heads, places)

    with ExitStack() as hooks:
        for module in filter(has_matrix, samples.model.modules()):
            hooks.enter_context(module.register_forward_hook(cut_graph))
        return observe(samples, read, layer_name, with_graph=True)


def _distances(seen: Observation, heads: list[_Call], places: Tensor) -> Tensor:
    named_features = None if seen.layer_name is None else seen.features
    distances, start = torch.zeros(len(places), dtype=torch.float64), 0
    for head in heads:
        weight = head.weight.flatten(1)
        if len(weight) == 1 and len(heads) == 1:  # one logit for two classes
            weight = torch.cat([-weight, weight])
        phi = head.inputs.flatten(1) if named_features is None else named_features
        if phi.shape[1] != weight.shape[1]:
            raise ValueError(
                f"plane distance needs features as wide as the classifier's input, "
                f"{weight.shape[1]}, and got {phi.shape[1]} "
                f"(layer_name={seen.layer_name!r})"
            )
        rows = (places - start).clamp(0, len(weight) - 1)
        found = plane_distance(phi, weight, rows)
        distances = torch.where((places >= start).cpu(), found, distances)
        start += len(weight)
    return distances


def _heads(seen: Observation, calls: list[_Call]) -> tuple[list[_Call], Tensor]:
    """Ask autograd for the layers whose outputs become the logits.

    :return: their calls, and for each sample the row of its class, counted through all
        of their rows.
    """
    labels, logits = seen.labels, seen.prediction.logits
    if not isinstance(logits, Tensor) or not logits.requires_grad:
        return [calls[-1]], labels
    with torch.enable_grad():
        logits = logits.reshape(len(labels), -1)
        of_labels = logits.gather(1, labels.clamp(max=logits.shape[1] - 1)[:, None])
        outputs = [call.output for call in calls]
        gradients = torch.autograd.grad(of_labels.sum(), outputs, allow_unused=True)
    heads = [
        (call, gradient)
        for call, gradient in zip(calls, gradients)
        if gradient is not None and gradient.shape == (len(labels), len(call.weight))
    ]
    if not heads or not any(gradient.any() for _, gradient in heads):
        return [calls[-1]], labels
    if len(heads) == 1 and len(heads[0][0].weight) == 1:
        return [heads[0][0]], labels
    # A softmax may leave one sample no gradient, but hardly its whole class.
    by_row = torch.cat([gradient for _, gradient in heads], 1).float()
    of_class = (labels[:, None] == labels).float() @ by_row
    return [call for call, _ in heads], of_class.argmax(1)


def plane_distance(features: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Compute d = φ(x)ᵀw_y for each sample."""
    return (features.cpu().double() * weight[labels].cpu().double()).sum(1)
