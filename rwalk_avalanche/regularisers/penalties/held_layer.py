"""A block's value and gradient at the weights that its layer has now."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._base.parameters import real_view
from ...curvature.layers import Adapter, Layer
from .blocks import Block
from .flat_buffers import Scalar, leading

HalfGradients = Iterable[tuple[Tensor, Tensor]]  # each after its parameter


class _BasePull(NamedTuple):
    """What a frozen base adds, as long as it stays O = W₀ − W* from the anchor."""

    row_sums: Tensor  # of the base, to notice a merge, which leaves no other sign
    product: Tensor | None  # Ω·O, unless that is zero
    value: Tensor


class HeldLayer:
    """A block, bound to its layer. Call it under ``torch.no_grad``."""

    def __init__(self, block: Block, layer: Layer) -> None:
        self.block, self.layer = block, layer
        self.bases, self.parameters = layer.stored, layer.parameters
        self._anchors = block.parts(block.anchor)
        self._base_pull: _BasePull | None = None
        self._resting_value: Tensor | None = None

    def add_gradient(self, gradients: Mapping[int, Tensor], weight: Scalar) -> Tensor:
        """Do as :meth:`Penalty.add_gradient`, with gradients by parameter ``id``."""
        rests = bool(gradients) and not any(id(p) in gradients for p in self.parameters)
        if rests and self._resting_value is not None:  # as another task's head does
            return self._resting_value
        adapters = self.layer.adapters()
        is_frozen = not any(base.requires_grad for base in self.bases)
        if adapters and is_frozen and self.block.score is None:
            value, halves = self._of_adapters(adapters)
        else:
            value, halves = self._of_whole_change(adapters)
        for parameter, half in halves:
            if (gradient := gradients.get(id(parameter))) is None:
                continue
            if isinstance(weight, Tensor):
                leading(gradient, half).addcmul_(half, 2 * weight)
            else:
                leading(gradient, half).add_(half, alpha=2 * weight)
        self._resting_value = value if rests else None
        return value

    def change(self, adapters: list[Adapter]) -> Tensor:
        """Compute ΔW, with the changes of these adapters."""
        change = torch.empty_like(self.block.anchor)
        for base, anchor, part in zip(
            self.bases, self._anchors, self.block.parts(change)
        ):
            torch.sub(leading(real_view(base), anchor), anchor, out=part)
        return change.addmm_(*self.joined(adapters)) if adapters else change

    def joined(self, adapters: list[Adapter]) -> tuple[Tensor, Tensor]:
        """Give B and C, whose product is the change that the adapters make to W."""
        anchor, start = self.block.anchor, int(self.block.has_bias)
        up = torch.cat([a.up.flatten(1).to(anchor) * a.scaling for a in adapters], 1)
        down = F.pad(
            torch.cat([a.down.flatten(1).to(anchor) for a in adapters]), (start, 0)
        )
        return up[: len(anchor)], down[:, : anchor.shape[1]]

    def _shared_out(
        self, adapters: list[Adapter], for_up: Tensor, for_down: Tensor
    ) -> HalfGradients:
        """Turn the gradients of B and C into those of each adapter's parameters."""
        ranks = [len(adapter.down) for adapter in adapters]
        downs = for_down[:, self.block.has_bias :].split(ranks)
        for (up, down, scaling), *halves in zip(
            adapters, for_up.split(ranks, 1), downs
        ):
            yield up, (halves[0] * scaling).unflatten(1, up.shape[1:])
            yield down, halves[1].unflatten(1, (-1, *down.shape[2:]))

    def _of_whole_change(self, adapters: list[Adapter]) -> tuple[Tensor, HalfGradients]:
        change = self.change(adapters)
        product = self.block.times(change)
        halves: list[tuple[Tensor, Tensor]] = [
            *zip(self.bases, self.block.parts(product))
        ]
        if adapters:
            up, down = self.joined(adapters)
            halves += self._shared_out(adapters, product @ down.T, up.T @ product)
        return product.flatten().dot(change.flatten()), halves

    def _of_adapters(self, adapters: list[Adapter]) -> tuple[Tensor, HalfGradients]:
        """Compute with ΔW = O + B·C, and no product of two wide matrices."""
        (up, down), pull = self.joined(adapters), self._pull_of_base()
        g_up, down_a = self.block.outputs.before(up), self.block.inputs.after(down)
        left, right = up.T @ g_up, down_a @ down.T  # Bᵀ·G·B and C·A·Cᵀ
        value = (left * right).sum() + pull.value
        for_up, for_down = g_up @ right, left @ down_a
        if pull.product is not None:
            pulled = pull.product @ down.T
            value += 2 * (pulled * up).sum()
            for_up += pulled
            for_down += up.T @ pull.product
        return value, self._shared_out(adapters, for_up, for_down)

    def _pull_of_base(self) -> _BasePull:
        row_sums = self.bases[0].flatten(1).sum(1, dtype=self.block.anchor.dtype)
        if self._base_pull is None or not row_sums.equal(self._base_pull.row_sums):
            offset = self.change([])
            product = self.block.times(offset) if offset.any() else None
            value = (
                offset.new_zeros(()) if product is None else (product * offset).sum()
            )
            self._base_pull = _BasePull(row_sums, product, value)
        return self._base_pull
