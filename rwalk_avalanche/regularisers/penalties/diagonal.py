"""What any penalty does, and the paper's diagonal one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..._base.parameters import as_real, tracked
from ..._stored.states import State
from .flat_buffers import FlatBuffers, Gradients, Move, Scalar, where_present
from .held_layer import HeldLayer

# Elements of θ − θ* that exist at one time: few enough on a CPU to stay in cache,
# and enough elsewhere to need few kernel launches.
_CPU_BLOCK, _DEVICE_BLOCK = 2**19, 2**24

# (r, x, y, 0, grad_input=out) sets out to 2·r·(x − y), in a single pass over memory.
_scaled_difference = torch.ops.aten.mse_loss_backward.grad_input


class Penalty(ABC):
    """(θ − θ*)ᵀ Ω (θ − θ*), for some matrix Ω. Call it under ``torch.no_grad``."""

    kind: ClassVar[str]
    held_layers: Mapping[str, HeldLayer] = {}  # the factored ones, while it is bound

    @property
    def diagonal_part(self) -> Penalty:
        """Give the penalty of all that is in no factored layer."""
        return self

    @property
    @abstractmethod
    def anchor(self) -> Mapping[str, Tensor]:
        """Give θ*, by parameter name."""

    @abstractmethod
    def diagonal(self, name: str) -> Tensor:
        """Copy the diagonal of Ω for one parameter, in its shape."""

    @abstractmethod
    def bind(self, parameters: Mapping[str, Tensor], model: nn.Module | None) -> None:
        """Take these of the model as θ from now on. ``({}, None)`` lets go of them."""

    @abstractmethod
    def displaced_names(self) -> set[str]:
        """Name the bound parameters that the penalty pulls on now."""

    @abstractmethod
    def held_names(self, model: nn.Module) -> list[str]:
        """Name the parameters whose Ω is not zero, even if the model has lost them."""

    @abstractmethod
    def rearrange(
        self, model: nn.Module, moves: Sequence[Move], forgotten: Collection[str]
    ) -> None:
        """Follow the moved rows, and let go of all else of the ``forgotten`` names."""

    @abstractmethod
    def add_gradient(self, gradients: Gradients, weight: Scalar) -> Scalar:
        """Add ``weight`` times the gradient at θ, and return the unweighted value."""

    @abstractmethod
    def value(self, model: nn.Module) -> float:
        """Compute the value at this model's weights. Nothing here changes."""

    @abstractmethod
    def state_dict(self) -> State:
        """Copy θ* and Ω, with the penalty's ``kind``."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: State) -> Penalty:
        """Make the penalty that a ``state_dict`` is of."""

    def has_diverged(self) -> bool:
        """Tell whether the weights are NaN, or over ten times their size from θ*."""
        size = 0.0
        for name, anchor in self.anchor.items():
            omega = self.diagonal(name)
            size += float(omega.sum() + omega.mul_(anchor).mul_(anchor).sum())
        return not float(self.add_gradient((), 0)) <= 200 * size


class _Block(NamedTuple):
    """Some parameters, as lists of tensors and as flat ones."""

    places: slice  # among the bound parameters
    thetas: list[Tensor]
    roots: list[Tensor]  # √Ω
    distances: list[Tensor]  # room for 2·√Ω·(θ − θ*)
    flat_anchors: Tensor
    flat_roots: Tensor
    flat_distances: Tensor


class DiagonalPenalty(Penalty):
    """Eq. 8's Σ Ω (θ − θ*)². It keeps √Ω, so one product gives value and gradient."""

    kind = "diagonal"

    def __init__(self) -> None:
        self.buffers = FlatBuffers(("anchor", "sqrt_importance"))
        self.bind({}, None)

    @property
    def anchor(self) -> Mapping[str, Tensor]:
        return self.buffers.views["anchor"]

    def diagonal(self, name: str) -> Tensor:
        return self.buffers.views["sqrt_importance"][name].square()

    def held_names(self, model: nn.Module) -> list[str]:
        return [name for name in self.anchor if self.diagonal(name).any()]

    def displaced_names(self) -> set[str]:
        return {
            name
            for name, theta in self._parameters.items()
            if (distance := theta - self.anchor[name]).count_nonzero()
            and distance.mul_(self.diagonal(name)).count_nonzero()
        }

    def bind(self, parameters: Mapping[str, Tensor], model: nn.Module | None) -> None:
        self.buffers.fit(parameters)
        self._parameters = parameters
        self._blocks: list[_Block] = []

    def rearrange(
        self, model: nn.Module, moves: Sequence[Move], forgotten: Collection[str]
    ) -> None:
        self.buffers.rearrange(moves, forgotten)

    def _make_blocks(self) -> list[_Block]:
        """Group neighbours in the buffers. The groups share one scratch tensor."""
        anchors, roots = self.anchor, self.buffers["sqrt_importance"]
        limit = _CPU_BLOCK if roots.is_cpu else _DEVICE_BLOCK
        runs: list[list[str]] = []
        start = end = -1
        for name in self._parameters:
            offset = int(anchors[name].storage_offset())
            if offset != end or end - start >= limit:
                runs.append([])
                start = offset
            runs[-1].append(name)
            end = offset + anchors[name].numel()
        sizes = [sum(anchors[name].numel() for name in names) for names in runs]
        scratch, blocks, place = roots.new_empty(max(sizes, default=0)), [], 0
        for names, size in zip(runs, sizes):
            members = [anchors[name] for name in names]
            start = int(members[0].storage_offset())
            views = [
                scratch.as_strided(a.shape, a.stride(), a.storage_offset() - start)
                for a in members
            ]
            blocks.append(
                _Block(
                    slice(place, place + len(names)),
                    [self._parameters[name] for name in names],
                    self.buffers.views_of("sqrt_importance", names),
                    views,
                    self.buffers["anchor"][start : start + size],
                    roots[start : start + size],
                    scratch[:size],
                )
            )
            place += len(names)
        return blocks

    def consolidate(self, omega: Iterable[tuple[str, Tensor]]) -> None:
        """Set Ω to ``omega`` by name, and θ* to θ wherever θ is finite."""
        for name, values in omega:
            self.buffers.views["sqrt_importance"][name].copy_(values).sqrt_()
        for name, theta in self._parameters.items():
            anchor = self.anchor[name]
            torch.where(theta.isfinite(), theta, anchor, out=anchor)

    def add_gradient(self, gradients: Gradients, weight: Scalar) -> Scalar:
        self._blocks = self._blocks or self._make_blocks()
        value: Any = 0.0
        for block in self._blocks:
            flat = block.flat_distances
            torch._foreach_copy_(block.distances, block.thetas)
            _scaled_difference(
                block.flat_roots, flat, block.flat_anchors, 0, grad_input=flat
            )
            square = flat.dot(flat)
            value = value + (square.item() if square.is_cpu else square)
            present, roots, distances = where_present(
                gradients[block.places], block.roots, block.distances
            )
            if present and isinstance(weight, Tensor):
                flat.mul_(weight)
                torch._foreach_addcmul_(present, roots, distances)
            elif present:
                torch._foreach_addcmul_(present, roots, distances, weight)
        return value / 4

    def value(self, model: nn.Module) -> float:
        other = self.from_state(self.state_dict())
        other.bind(as_real(tracked(model, self.anchor)), model)
        return float(other.add_gradient((), 0))

    def state_dict(self) -> State:
        fields = {field: self.buffers.export(field) for field in self.buffers.views}
        return {"kind": self.kind, **fields}

    @classmethod
    def from_state(cls, state: State) -> DiagonalPenalty:
        penalty = cls()
        penalty.buffers.fit(state["anchor"])
        for field in penalty.buffers.views:
            penalty.buffers.assign(field, state[field])
        return penalty
