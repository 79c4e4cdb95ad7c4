"""The step of layers without adapters. Layers of one form share their operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ..._base.parameters import real_view
from ...curvature.factors import Factor
from .flat_buffers import Scalar, leading
from .held_layer import HeldLayer

# The most weights in a stack of several layers: few enough on a CPU to stay in cache,
# and enough elsewhere to need few kernel launches.
_CPU_STACK, _DEVICE_STACK = 2**21, 2**24


class LayerStack:
    """Layers whose factors have the same shapes, multiplied as one batch.

    All views are made here, once. Call it under ``torch.no_grad``.

    :param scratch: two rows with room for all the layers' matrices. Stacks share it.
    """

    def __init__(self, layers: Sequence[HeldLayer], scratch: Tensor) -> None:
        blocks = [held.block for held in layers]
        self._outputs = _StackedFactor([block.outputs for block in blocks])
        self._inputs = _StackedFactor([block.inputs for block in blocks])
        shape = len(blocks), *blocks[0].anchor.shape
        self._flat_change, self._flat_product = scratch[:, : _size(layers)]
        self._change = self._flat_change.view(shape)
        self._product = self._flat_product.view(shape)
        self._ids: list[int] = []  # of the parameters, in the order of the next two
        self._differences: list[tuple[Tensor, Tensor, Tensor]] = []
        self._halves: list[Tensor] = []
        self._scored: list[list[Tensor]] = [[], [], []]  # Ω·ΔW, the score and ΔW
        for held, change, product in zip(layers, self._change, self._product):
            block = held.block
            for parameter, anchor, part in zip(
                held.layer.stored, block.parts(block.anchor), block.parts(change)
            ):
                theta = leading(real_view(parameter), anchor)
                self._differences.append((theta, anchor, part))
                self._ids.append(id(parameter))
            self._halves += block.parts(product)
            if block.score is not None:
                for tensors, tensor in zip(
                    self._scored, (product, block.score, change)
                ):
                    tensors.append(tensor)
        self._resting_value: Tensor | None = None

    def add_gradient(self, gradients: Mapping[int, Tensor], weight: Scalar) -> Tensor:
        """Do as :meth:`Penalty.add_gradient`, with gradients by ``id`` of parameter."""
        pairs = [(gradients.get(key), h) for key, h in zip(self._ids, self._halves)]
        present = [leading(g, half) for g, half in pairs if g is not None]
        halves = [half for g, half in pairs if g is not None]
        rests = bool(gradients) and not present  # as another task's head does
        if rests and self._resting_value is not None:
            return self._resting_value
        for theta, anchor, part in self._differences:
            torch.sub(theta, anchor, out=part)
        self._multiply()
        value = self._flat_product.dot(self._flat_change)
        if isinstance(weight, Tensor):
            self._flat_product.mul_(weight)
            weight = 1.0
        if present:
            torch._foreach_add_(present, halves, alpha=2 * weight)
        self._resting_value = value if rests else None
        return value

    def _multiply(self) -> None:
        """Set the product to G·ΔW·A + score·ΔW."""
        change, product = self._change, self._product
        g, a = self._outputs, self._inputs
        # A whole G cannot multiply in place, and so needs ΔW·A somewhere else.
        right = product if g.is_low_rank else torch.empty_like(product)
        if a.is_low_rank:
            torch.mul(change, a.rest_as_row, out=right)
            right.baddbmm_(change.bmm(a.matrix), a.transposed)
        else:
            torch.bmm(change, a.matrix, out=right)
        if g.is_low_rank:
            projected = g.transposed.bmm(product)
            product.mul_(g.rest_as_column).baddbmm_(g.matrix, projected)
        else:
            torch.bmm(g.matrix, right, out=product)
        products, scores, changes = self._scored
        if scores:
            torch._foreach_addcmul_(products, scores, changes)


class _StackedFactor:
    """Factors of one shape, as batches of matrices."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        self.matrix = _stacked([factor.matrix for factor in factors])
        self.transposed = self.matrix.mT
        rests = [factor.rest for factor in factors if factor.rest is not None]
        self.is_low_rank = bool(rests)
        if rests:
            self.rest_as_row = _stacked(rests)[:, None]
            self.rest_as_column = self.rest_as_row.mT


def _stacked(tensors: list[Tensor]) -> Tensor:
    """Stack the tensors. A single one needs no copy."""
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def _size(layers: Sequence[HeldLayer]) -> int:
    return sum(held.block.anchor.numel() for held in layers)


def stacks_of(layers: Iterable[HeldLayer]) -> list[LayerStack]:
    """Group the layers by form. Each head stands alone, since most of them rest."""
    by_form: dict[Hashable, list[HeldLayer]] = defaultdict(list)
    for held in layers:
        block = held.block
        factors = block.outputs, block.inputs
        form = tuple((f.matrix.shape, f.rest is None) for f in factors)
        by_form[id(held) if block.is_head else form].append(held)
    groups: list[list[HeldLayer]] = []
    for alike in by_form.values():
        anchor = alike[0].block.anchor
        most = (_CPU_STACK if anchor.is_cpu else _DEVICE_STACK) // anchor.numel() or 1
        groups += [alike[i : i + most] for i in range(0, len(alike), most)]
    if not groups:
        return []
    anchors = [group[0].block.anchor for group in groups]
    widest = max(anchors, key=Tensor.element_size)
    scratch = widest.new_empty(2, max(map(_size, groups)))
    return [
        LayerStack(group, scratch.view(anchor.dtype))
        for group, anchor in zip(groups, anchors)
    ]
