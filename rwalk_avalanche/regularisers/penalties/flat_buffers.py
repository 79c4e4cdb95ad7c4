"""Model-sized flat tensors, addressed by parameter name, that follow a model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]  # None where a parameter has none
Scalar = float | Tensor  # a float on the CPU, where that is quicker


class Move(NamedTuple):
    """The first ``rows`` of ``source`` are now in ``target``, from row ``start`` on."""

    source: str
    target: str
    start: int
    rows: int


def rearrange(
    tensors: Mapping[str, Tensor], moves: Sequence[Move], forgotten: Iterable[str]
) -> None:
    """Carry rows to their new places, and zero the rest of the ``forgotten`` names."""
    moves = [m for m in moves if m.source in tensors and m.target in tensors]
    carried = [tensors[move.source][: move.rows].clone() for move in moves]
    for name in filter(tensors.__contains__, forgotten):
        tensors[name].zero_()
    for move, rows in zip(moves, carried):
        tensors[move.target][move.start : move.start + len(rows)] = rows


def grew(old: Sequence[int], new: Sequence[int]) -> bool:
    """Tell whether shape ``new`` contains shape ``old`` as its leading block."""
    return len(old) == len(new) and all(a <= b for a, b in zip(old, new))


def leading(tensor: Tensor, like: Tensor) -> Tensor:
    """View the part that a tensor had before it grew from the shape of ``like``."""
    if tensor.shape == like.shape:
        return tensor
    return tensor[tuple(map(slice, like.shape))]


class FlatBuffers:
    """One flat tensor for each field, with a view into it for each parameter.

    An equation over the whole model is then one operation on ``buffers[field]``.
    The views have their parameters' strides, which keeps ``torch._foreach_*`` on its
    fast path for channels-last models.
    """

    def __init__(self, fields: Iterable[str]) -> None:
        self._flat = {field: torch.zeros(0) for field in fields}
        self._layout: list[Any] = []
        self.views: dict[str, dict[str, Tensor]] = {field: {} for field in self._flat}

    def __getitem__(self, field: str) -> Tensor:
        return self._flat[field]

    def __contains__(self, field: str) -> bool:
        return field in self._flat

    @property
    def templates(self) -> dict[str, Tensor]:
        """Give a tensor of the right shape for each name that has room here."""
        return next(iter(self.views.values()))

    def fit(self, parameters: Mapping[str, Tensor]) -> None:
        """Make room for ``parameters``, on their device, in at least single precision.

        Names that are absent keep their values, in case they come back. So does the
        leading block of a parameter that grew. Everything else starts at zero.
        """
        layout = [
            (name, p.shape, p.stride(), p.dtype, p.device)
            for name, p in parameters.items()
        ]
        if layout == self._layout or not parameters:
            return
        like = {**self.templates, **parameters}
        double = any(p.dtype == torch.float64 for p in parameters.values())
        dtype = torch.float64 if double else torch.float32
        device, *others = {p.device for p in parameters.values()}
        if others:
            raise ValueError(
                f"the trainable weights must be on one device, and they are on "
                f"{device} and {others[0]}"
            )
        size = sum(p.numel() for p in like.values())
        like = {name: torch.empty_like(p, device="meta") for name, p in like.items()}
        for field in self._flat:  # one at a time, so that the peak is one more buffer
            flat = torch.zeros(size, dtype=dtype, device=device)
            views, offset = {}, 0
            for name, p in like.items():
                views[name] = flat.as_strided(p.shape, p.stride(), offset)
                offset += p.numel()
                old = self.views[field].get(name)
                if old is not None and grew(old.shape, p.shape):
                    leading(views[name], old).copy_(old)
            self._flat[field], self.views[field] = flat, views
        self._layout = layout

    def views_of(self, field: str, names: Iterable[str]) -> list[Tensor]:
        """List the views of one field, in the order of ``names``."""
        return [self.views[field][name] for name in names]

    def rearrange(self, moves: Sequence[Move], forgotten: Collection[str]) -> None:
        """Apply :func:`rearrange` to every field."""
        for views in self.views.values():
            rearrange(views, moves, forgotten)

    def export(self, field: str) -> dict[str, Tensor]:
        """Copy one field, by parameter name."""
        return {name: view.clone() for name, view in self.views[field].items()}

    def assign(self, field: str, values: Mapping[str, Tensor]) -> None:
        """Overwrite one field for the names in ``values``."""
        for name, value in values.items():
            self.views[field][name].copy_(value)


def where_present(gradients: Gradients, *others: list[Tensor]) -> list[list[Tensor]]:
    """Drop the places without a gradient, from ``gradients`` and each other list."""
    present = [g for g in gradients if g is not None]
    if present and len(present) == len(gradients):
        return [present, *others]
    kept = ([t for t, g in zip(other, gradients) if g is not None] for other in others)
    return [present, *kept]
