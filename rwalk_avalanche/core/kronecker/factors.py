"""One side of a Kronecker product: a symmetric matrix, whole or of low rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# A step may spend this many multiplications on one side of a layer: so many for each
# weight, or so many in all if that is more.
_COST_A_WEIGHT, _COST_A_LAYER = 256, 2**26
_RANK_STEP = 64  # matrix products are quickest at multiples of their tile
# A sum over samples is exact up to this width, and above it is a sketch of so many
# columns.
_WIDEST_EXACT, _SKETCH_COLUMNS = 1024, 512


def rank_for(width: int, weights: int) -> int | None:
    """The rank of a factor in a layer of so many weights, or None to keep it whole."""
    cost = min(max(_COST_A_WEIGHT, _COST_A_LAYER // weights), _WIDEST_EXACT)
    return None if width <= cost else cost // 2 // _RANK_STEP * _RANK_STEP


def eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues of at least 0, rising, and their vectors, in double on the CPU.

    Single precision can fail to converge, and some devices lack doubles.
    """
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    return values.clamp(min=0), vectors


class Factor(NamedTuple):
    """``matrix`` if ``rest`` is None, and otherwise matrix·matrixᵀ + diag(rest)."""

    matrix: Tensor
    rest: Tensor | None = None

    @property
    def width(self) -> int:
        return len(self.matrix)

    def diagonal(self) -> Tensor:
        if self.rest is None:
            return self.matrix.diagonal()
        return self.matrix.square().sum(1) + self.rest

    def trace(self) -> float:
        return float(self.diagonal().sum())

    def dense(self) -> Tensor:
        if self.rest is None:
            return self.matrix
        return self.matrix @ self.matrix.T + self.rest.diag()

    def after(self, rows: Tensor) -> Tensor:
        """rows·factor."""
        if self.rest is None:
            return rows @ self.matrix
        return (rows * self.rest).addmm_(rows @ self.matrix, self.matrix.T)

    def before(self, columns: Tensor) -> Tensor:
        """factor·columns."""
        if self.rest is None:
            return self.matrix @ columns
        scaled = self.rest[:, None] * columns
        return scaled.addmm_(self.matrix, self.matrix.T @ columns)

    def scaled(self, by: float) -> Factor:
        if self.rest is None:
            return Factor(self.matrix * by)
        return Factor(self.matrix * by**0.5, self.rest * by)

    def plus_identity(self, times: float) -> Factor:
        if self.rest is None:
            return Factor(self.matrix.diagonal_scatter(self.diagonal() + times))
        return Factor(self.matrix, self.rest + times)

    def resized(self, width: int, start: int = 0) -> Factor:
        """Its rows and columns from ``start`` to ``width``. New ones are zero."""
        sides = -start, width - self.width
        if self.rest is None:
            return Factor(F.pad(self.matrix, sides * 2))
        return Factor(F.pad(self.matrix, (0, 0, *sides)), F.pad(self.rest, sides))

    def to(self, like: Tensor) -> Factor:
        return Factor(
            self.matrix.to(like), self.rest if self.rest is None else self.rest.to(like)
        )

    def root(self) -> Tensor:
        """R, in double on the CPU, such that the factor is R·Rᵀ plus ``rest``."""
        if self.rest is not None:
            return self.matrix.cpu().double()
        values, vectors = eigen(self.matrix)
        return vectors * values.sqrt()


def summed(factors: Sequence[Factor], rank: int | None) -> Factor:
    """Their sum, as ``rank`` leading directions and the diagonal that they leave."""
    if rank is None:
        return Factor(torch.stack([factor.dense() for factor in factors]).sum(0))
    like = factors[0].matrix
    roots = torch.cat([factor.root() for factor in factors], 1)
    leading = (roots @ eigen(roots.T @ roots)[1][:, -rank:]).to(like)
    diagonal = torch.stack([factor.diagonal() for factor in factors]).sum(0)
    return Factor(leading, (diagonal - leading.square().sum(1)).clamp(min=0))


class OuterSum:
    """Σ x·xᵀ over rows x, in memory that grows only linearly for wide ones.

    A wide sum S is kept as its diagonal and S·Z, for a random Z. That gives Nyström's
    S·Z·(Zᵀ·S·Z)⁺·Zᵀ·S, which never exceeds S, and equals it if its rank is low.

    :ivar totals: the tensors to add up over the processes.
    :param draw: gives Z of a shape. Sums may share one.
    """

    def __init__(self, width: int, like: Tensor, draw: Callable[..., Tensor]) -> None:
        self._directions: Tensor | None = None
        if width <= _WIDEST_EXACT:
            self.totals = [like.new_zeros(width, width)]
        else:
            shape = width, _SKETCH_COLUMNS
            self._directions = draw(shape).to(like)
            self.totals = [like.new_zeros(shape), like.new_zeros(width)]

    def add(self, rows: Tensor, weight: float = 1) -> None:
        rows = rows.to(self.totals[0])
        if self._directions is None:
            self.totals[0].addmm_(rows.T, rows, alpha=weight)
        else:
            self.totals[0].addmm_(rows.T, rows @ self._directions, alpha=weight)
            self.totals[1].add_(rows.square().sum(0), alpha=weight)

    def factor(self) -> Factor:
        if self._directions is None:
            return Factor(self.totals[0])
        product, diagonal = self.totals
        sketch = product.cpu().double()
        core = self._directions.cpu().double().T @ sketch
        values, vectors = eigen((core + core.T) / 2)
        kept = values > 10 * torch.finfo(product.dtype).eps * values[-1]
        root = (sketch @ (vectors[:, kept] / values[kept].sqrt())).to(product)
        return Factor(root, (diagonal - root.square().sum(1)).clamp(min=0))
