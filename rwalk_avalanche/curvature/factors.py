"""One side of a Kronecker product: a symmetric matrix, whole or of low rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .layers import Layer

# A factor is whole if it is no wider than this, and costs a step few multiplications.
_WIDEST_WHOLE = 1024
_WHOLE_OUTPUT_COST, _WHOLE_INPUT_COST = 2**23, 2**26
# Otherwise it has one of these ranks. Under LoRA a step is cheap at a higher one.
_OUTPUT_RANK, _INPUT_RANK, _LORA_RANK = 16, 32, 128
_SKETCH_COLUMNS = 3  # for each direction that is kept


def ranks_for(layer: Layer) -> tuple[int | None, int | None]:
    """Choose the ranks of the layer's G and A. None stands for a whole matrix."""
    height, width = layer.shape

    def rank(size: int, most_cost: int, low_rank: int) -> int | None:
        if layer.lora is not None:
            low_rank = _LORA_RANK
        is_cheap = size <= _WIDEST_WHOLE and size * height * width <= most_cost
        return None if is_cheap or size <= 2 * low_rank else low_rank

    return (
        rank(height, _WHOLE_OUTPUT_COST, _OUTPUT_RANK),
        rank(width, _WHOLE_INPUT_COST, _INPUT_RANK),
    )


def eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Compute rising eigenvalues of at least 0, and vectors, in double on the CPU.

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
        """Compute rows·factor."""
        if self.rest is None:
            return rows @ self.matrix
        return (rows * self.rest).addmm_(rows @ self.matrix, self.matrix.T)

    def before(self, columns: Tensor) -> Tensor:
        """Compute factor·columns."""
        if self.rest is None:
            return self.matrix @ columns
        scaled = self.rest[:, None] * columns
        return scaled.addmm_(self.matrix, self.matrix.T @ columns)

    def scaled(self, by: float) -> Factor:
        if self.rest is None:
            return Factor(self.matrix * by)
        return Factor(self.matrix * by**0.5, self.rest * by)

    def damped(self, share: float) -> Factor:
        """Add this share of the mean diagonal to the diagonal."""
        times = share * self.trace() / self.width
        if self.rest is None:
            return Factor(self.matrix.diagonal_scatter(self.diagonal() + times))
        return Factor(self.matrix, self.rest + times)

    def resized(self, width: int, start: int = 0) -> Factor:
        """Take its rows and columns from ``start`` to ``width``. New ones are zero."""
        sides = -start, width - self.width
        if self.rest is None:
            return Factor(F.pad(self.matrix, sides * 2))
        return Factor(F.pad(self.matrix, (0, 0, *sides)), F.pad(self.rest, sides))

    def to(self, like: Tensor) -> Factor:
        return Factor(
            self.matrix.to(like), self.rest if self.rest is None else self.rest.to(like)
        )

    def root(self) -> Tensor:
        """Compute R, in double on the CPU, so that the factor is R·Rᵀ plus ``rest``."""
        if self.rest is not None:
            return self.matrix.cpu().double()
        values, vectors = eigen(self.matrix)
        return vectors * values.sqrt()


def summed(factors: Sequence[Factor], rank: int | None) -> Factor:
    """Sum them, as ``rank`` leading directions and the diagonal that those leave."""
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
    :param rank: how many directions will be kept of the sum, or None for all.
    :param draw: gives Z of a shape. Sums may share one.
    """

    def __init__(
        self, width: int, rank: int | None, like: Tensor, draw: Callable[..., Tensor]
    ) -> None:
        self._directions: Tensor | None = None
        if rank is None or width <= 2 * _SKETCH_COLUMNS * rank:
            self.totals = [like.new_zeros(width, width)]
        else:
            shape = width, _SKETCH_COLUMNS * rank
            self._directions = draw(shape).to(like)
            self.totals = [like.new_zeros(shape), like.new_zeros(width)]

    def add(self, rows: Tensor) -> None:
        if self._directions is None:
            self.totals[0].addmm_(rows.T, rows)
        else:
            self.totals[0].addmm_(rows.T, rows @ self._directions)
            self.totals[1].add_(rows.square().sum(0))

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
