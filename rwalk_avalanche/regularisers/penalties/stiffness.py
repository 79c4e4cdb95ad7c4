"""SGD's step limit, which ``step_limit`` explains, for a factored layer."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...curvature.factors import Factor
from .blocks import Block
from .held_layer import HeldLayer


class _Spectrum(NamedTuple):
    """A matrix that is no smaller than a sum of factors, in its eigenbasis."""

    vectors: Tensor
    values: Tensor  # of each vector, and last that of all other directions

    @classmethod
    def above(cls, factors: Sequence[Factor]) -> _Spectrum:
        roots = torch.cat([factor.root() for factor in factors], 1)
        vectors, singular, _ = torch.linalg.svd(roots, full_matrices=False)
        floor = sum(
            float(factor.rest.max()) for factor in factors if factor.rest is not None
        )
        values = torch.cat([singular.square(), singular.new_zeros(1)]) + floor
        return cls(vectors.to(factors[0].matrix), values.to(factors[0].matrix))


# An online stream binds the penalty anew for each small part of a task.
_latest_spectra: WeakKeyDictionary[Block, Any] = WeakKeyDictionary()


def _spectra(
    blocks: list[tuple[Block, float]], shape: tuple[int, int], start: int
) -> list[_Spectrum]:
    """Bound Σ Gₜ, and Σ Aₜ from column ``start``."""
    (first, weight), *others = blocks
    key, (height, width) = (weight, others, shape, start), shape
    if first not in _latest_spectra or _latest_spectra[first][0] != key:
        outputs = [block.outputs.scaled(w).resized(height) for block, w in blocks]
        inputs = [block.inputs.resized(width, start) for block, _ in blocks]
        _latest_spectra[first] = key, *map(_Spectrum.above, (outputs, inputs))
    return _latest_spectra[first][1:]


class LayerStiffness:
    """A bound on the Ω of all the terms on one layer: Σ Gₜ ⊗ Aₜ ≤ (Σ Gₜ) ⊗ (Σ Aₜ).

    :param terms: the layer in each penalty that holds it, with that penalty's weight.
    :param diagonal: the largest entry that diagonal penalties add to it.
    :param trained: the ``id`` of each parameter that the optimizer moves.
    """

    def __init__(
        self,
        terms: Sequence[tuple[HeldLayer, float]],
        diagonal: float,
        trained: Container[int],
    ) -> None:
        self._held = terms[0][0]
        layer, blocks = self._held.layer, [(term.block, w) for term, w in terms]
        self._moves_weight = id(layer.stored[0]) in trained
        self._moves_bias = id(layer.bias) in trained
        start = int(layer.bias is not None and not self._moves_bias)
        self._outputs, self._inputs = _spectra(blocks, layer.shape, start)
        scores = (
            w * float(term.score.max()) for term, w in blocks if term.score is not None
        )
        values = self._outputs.values.outer(self._inputs.values)
        self._curvatures = values + diagonal + sum(scores)
        self._largest = float(self._curvatures.max())

    def limit(self, rates: Mapping[int, float]) -> None:
        """Divide ``.grad`` by r·k along each eigenvector where that is above 1.

        :param rates: 2·r, by ``id`` of parameter.
        """
        with torch.autocast(self._curvatures.device.type, enabled=False):
            self._limit_base(rates)
            self._limit_adapters(rates)

    def _limit_base(self, rates: Mapping[int, float]) -> None:
        layer = self._held.layer
        weight, bias = layer.stored[0], layer.bias if self._moves_bias else None
        rate = max(rates.get(id(weight), 0), rates.get(id(bias), 0))
        if rate * self._largest <= 1:
            return
        of_bias = None if bias is None else bias.grad
        if not self._moves_weight or weight.grad is None:
            if of_bias is not None:
                of_bias.div_(rate * self._largest)
            return
        if bias is not None and of_bias is None:
            of_bias = torch.zeros_like(bias)
        gradient = weight.grad.to_dense()
        limited = self._limited(layer.as_matrix(gradient, of_bias), rate)
        columns = limited[:, self._moves_bias :].unflatten(1, layer.weight.shape[1:])
        layer.oriented(gradient).copy_(columns)
        if weight.grad.is_sparse:
            weight.grad = gradient.to_sparse(weight.grad.sparse_dim())
        if of_bias is not None:
            of_bias.copy_(limited[:, 0])

    def _limited(self, gradient: Tensor, rate: float) -> Tensor:
        left, right = self._outputs.vectors, self._inputs.vectors
        shares = (rate * self._curvatures).clamp_(min=1).reciprocal_()
        # The last row and column are for the directions that the vectors leave out.
        neither, only_left, only_right = (
            shares[-1, -1],
            shares[:-1, -1:],
            shares[-1:, :-1],
        )
        rows = left.T @ gradient
        both = (shares[:-1, :-1] - only_left - only_right + neither) * (rows @ right)
        columns = (only_right - neither) * (gradient @ right) + left @ both
        outside = neither * gradient + left @ ((only_left - neither) * rows)
        return outside + columns @ right.T

    def _limit_adapters(self, rates: Mapping[int, float]) -> None:
        """Limit the adapters' steps. B's curvature grows with C, and C's with B."""
        adapters = self._held.layer.adapters()
        moved = [p for up, down, _ in adapters for p in (up, down) if id(p) in rates]
        if not moved:
            return
        like = self._curvatures
        along = like.new_zeros(())
        for up, down, scaling in adapters:
            up, down = up.flatten(1).to(like), down.flatten(1).to(like)
            g, a = self._outputs, self._inputs
            along += scaling**2 * (
                g.values.max() * _size(a, down, self._moves_bias)
                + a.values.max() * _size(g, up.T, False)
            )
        for parameter in moved:
            if parameter.grad is not None:
                parameter.grad.div_((rates[id(parameter)] * along).clamp(min=1))


def _size(spectrum: _Spectrum, rows: Tensor, skips_first: bool) -> Tensor:
    """Bound tr(rows·factor·rowsᵀ) from above."""
    along = (rows @ spectrum.vectors[skips_first:]).square().sum(0)
    return along.dot(spectrum.values[:-1]) + spectrum.values[-1] * rows.square().sum()
