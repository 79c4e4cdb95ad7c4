"""One layer's part of the penalty, and how a new task joins it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._stored.states import State
from ...curvature.factors import Factor, ranks_for, summed
from ...curvature.kronecker import LayerFisher
from ...curvature.layers import Layer
from .flat_buffers import grew, leading

# G and A gain these shares of their mean diagonal, so that a unit that the task has
# left silent does not wake for free. A head's G does not, and new classes stay free.
_OUTPUT_DAMPING, _INPUT_DAMPING = 0.1, 0.02


@dataclass(frozen=True, eq=False)
class Block:
    """tr(G·ΔW·A·ΔWᵀ) + Σ score·ΔW². Its tensors are never changed in place.

    :ivar names: of the weight and of any bias, in the model that gave the anchor.
    :ivar weight_shape: with the outputs first, even if it ``is_transposed``.
    """

    outputs: Factor  # G
    inputs: Factor  # A, with a trace of 1
    anchor: Tensor  # W*
    score: Tensor | None
    names: list[str]
    weight_shape: list[int]
    is_transposed: bool
    is_head: bool

    @property
    def has_bias(self) -> bool:
        return len(self.names) > 1

    def fits(self, layer: Layer) -> bool:
        """Tell whether the layer is this one, perhaps with more outputs or inputs."""
        old, new = self.weight_shape, list(layer.weight.shape)
        has_same_form = old[2:] == new[2:] and self.has_bias == (layer.bias is not None)
        return has_same_form and grew(old, new)

    def parts(self, matrix: Tensor) -> list[Tensor]:
        """View a matrix like W in the shapes of the weight and of any bias."""
        weight = matrix[:, self.has_bias :].unflatten(1, self.weight_shape[1:])
        weight = weight.T if self.is_transposed else weight
        return [weight, matrix[:, 0]] if self.has_bias else [weight]

    def fisher_diagonal(self) -> Tensor:
        return self.outputs.diagonal().outer(self.inputs.diagonal())

    def diagonal(self) -> Tensor:
        fisher = self.fisher_diagonal()
        return fisher if self.score is None else fisher.add_(self.score)

    def times(self, change: Tensor) -> Tensor:
        """Compute Ω·ΔW, which is half the gradient."""
        product = self.outputs.before(self.inputs.after(change))
        return product if self.score is None else product.addcmul_(self.score, change)

    def to(self, weight: Tensor) -> Block:
        """Move it to the weight's device, in at least single precision."""
        dtype = torch.promote_types(weight.dtype, torch.float32)
        like = self.anchor.to(weight.device, dtype)
        if like is self.anchor:
            return self
        return replace(
            self,
            outputs=self.outputs.to(like),
            inputs=self.inputs.to(like),
            anchor=like,
            score=None if self.score is None else self.score.to(like),
        )

    def as_data(self) -> State:
        sides = {"outputs": list(self.outputs), "inputs": list(self.inputs)}
        return {**vars(self), **sides}

    @classmethod
    def from_data(cls, data: Any) -> Block:
        sides = {side: Factor(*data[side]) for side in ("outputs", "inputs")}
        return cls(**{**data, **sides})


def task_term(fisher: LayerFisher, weight: float) -> tuple[Factor, Factor]:
    """Give G and A for one task's part of the penalty."""
    outputs = (
        fisher.outputs if fisher.is_head else fisher.outputs.damped(_OUTPUT_DAMPING)
    )
    return outputs.scaled(weight), fisher.inputs.damped(_INPUT_DAMPING)


def merged(
    terms: list[tuple[Factor, Factor]], layer: Layer
) -> tuple[Factor, Factor] | None:
    """Make one G ⊗ A in place of the sum of the terms, or None if that is zero.

    G = Σ tr(Aₜ)·Gₜ, and A = Σ tr(Gₜ)·Aₜ / Σ tr(Gₜ)·tr(Aₜ). The product then has the
    sum's partial traces on both sides, whatever the order of the tasks.
    """
    total = sum(g.trace() * a.trace() for g, a in terms)
    if not total:
        return None
    (height, width), (output_rank, input_rank) = layer.shape, ranks_for(layer)
    outputs = [g.scaled(a.trace()).resized(height) for g, a in terms]
    inputs = [a.scaled(g.trace() / total).resized(width) for g, a in terms]
    return summed(outputs, output_rank), summed(inputs, input_rank)


def joined(
    parts: list[tuple[int, Block]], layer: Layer, names: list[str]
) -> Block | None:
    """Make one block for a layer that has these blocks' rows, each from its start."""
    parts = [(start, block.to(layer.weight)) for start, block in parts]
    terms = [
        (block.outputs.resized(block.outputs.width, -start), block.inputs)
        for start, block in parts
    ]
    if not (factors := merged(terms, layer)):
        return None
    anchor = parts[0][1].anchor.new_zeros(layer.shape)
    score = torch.zeros_like(anchor)
    for start, block in parts:
        leading(anchor[start:], block.anchor).copy_(block.anchor)
        if block.score is not None:
            leading(score[start:], block.score).copy_(block.score)
    shape, is_head = list(layer.weight.shape), any(b.is_head for _, b in parts)
    return Block(*factors, anchor, score, names, shape, layer.is_transposed, is_head)
