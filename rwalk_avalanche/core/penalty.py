"""Quadratic penalties on the distance of the weights from an anchor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .flat_buffers import FlatBuffers, Gradients, Scalar, where_present

# Elements of θ − θ* that exist at one time: few enough on a CPU to stay in cache,
# and enough elsewhere to need few kernel launches.
_CPU_BLOCK, _DEVICE_BLOCK = 2**19, 2**24


class Penalty(ABC):
    """(θ − θ*)ᵀ Ω (θ − θ*), for some matrix Ω. Call it under ``torch.no_grad``."""

    @property
    @abstractmethod
    def anchor(self) -> Mapping[str, Tensor]:
        """θ*, by parameter name."""

    @abstractmethod
    def diagonal(self, name: str) -> Tensor:
        """The diagonal of Ω for one parameter, in that parameter's shape."""

    @abstractmethod
    def bind(self, parameters: Mapping[str, Tensor]) -> None:
        """Take these as θ from now on. An empty mapping lets go of them."""

    @abstractmethod
    def add_gradient(self, gradients: Gradients, weight: Scalar) -> Scalar:
        """Add ``weight`` times the gradient at θ, and return the unweighted value."""

    @abstractmethod
    def value(self, parameters: Mapping[str, Tensor]) -> float:
        """The value at other weights. Nothing here changes."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Copies of θ* and Ω, with the ``kind`` that :func:`load_penalty` goes by."""

    def held_names(self) -> list[str]:
        """The parameters for which Ω is not zero."""
        return [name for name in self.anchor if self.diagonal(name).any()]


class DiagonalPenalty(Penalty):
    """Eq. 8's Σ Ω (θ − θ*)². It keeps √Ω, so one product gives value and gradient."""

    def __init__(self) -> None:
        self.buffers = FlatBuffers(("anchor", "sqrt_importance"))
        self.bind({})

    @property
    def anchor(self) -> Mapping[str, Tensor]:
        return self.buffers.views["anchor"]

    def diagonal(self, name: str) -> Tensor:
        return self.buffers.views["sqrt_importance"][name].square()

    def bind(self, parameters: Mapping[str, Tensor]) -> None:
        self.buffers.fit(parameters)
        self._parameters = parameters
        self._is_on_cpu = self.buffers["anchor"].is_cpu
        names, theta = list(parameters), list(parameters.values())
        anchors = self.buffers.views_of("anchor", names)
        roots = self.buffers.views_of("sqrt_importance", names)
        self._blocks = []
        start = size = 0
        for stop, parameter in enumerate(theta, 1):
            size += parameter.numel()
            is_full = size >= (_CPU_BLOCK if self._is_on_cpu else _DEVICE_BLOCK)
            if is_full or stop == len(theta):
                block = slice(start, stop)
                self._blocks.append((block, theta[block], anchors[block], roots[block]))
                start, size = stop, 0

    def consolidate(self, omega: Iterable[tuple[str, Tensor]]) -> None:
        """Ω ← ``omega`` by name, and θ* ← θ wherever θ is finite."""
        for name, values in omega:
            self.buffers.views["sqrt_importance"][name].copy_(values).sqrt_()
        for name, theta in self._parameters.items():
            anchor = self.anchor[name]
            anchor.copy_(torch.where(theta.isfinite(), theta, anchor))

    def add_gradient(self, gradients: Gradients, weight: Scalar) -> Scalar:
        value: Scalar = 0.0
        for block, theta, anchors, roots in self._blocks:
            distances = list(torch._foreach_sub(theta, anchors))
            torch._foreach_mul_(distances, roots)  # √Ω·(θ − θ*)
            value = value + self._sum_of_squares(distances)
            present, roots, distances = where_present(
                gradients[block], roots, distances
            )
            if present and isinstance(weight, Tensor):
                torch._foreach_mul_(distances, weight)
                torch._foreach_addcmul_(present, roots, distances, 2)
            elif present:
                torch._foreach_addcmul_(present, roots, distances, 2 * float(weight))
        return value

    def _sum_of_squares(self, tensors: list[Tensor]) -> Scalar:
        if not self._is_on_cpu:
            return torch.stack(torch._foreach_norm(tensors)).square().sum()
        # They are dense in some order. A dot product is twice as quick as a norm.
        flat = [tensor.as_strided((tensor.numel(),), (1,)) for tensor in tensors]
        return sum([values.dot(values).item() for values in flat])

    def value(self, parameters: Mapping[str, Tensor]) -> float:
        other = load_penalty(self.state_dict())
        other.bind(parameters)
        return float(other.add_gradient((), 0))

    def state_dict(self) -> dict[str, Any]:
        fields = {field: self.buffers.export(field) for field in self.buffers.views}
        return {"kind": "diagonal", **fields}


def load_penalty(state: Mapping[str, Any]) -> DiagonalPenalty:
    """The penalty that a ``state_dict`` is of."""
    penalty = DiagonalPenalty()
    penalty.buffers.fit(state["anchor"])
    for field in penalty.buffers.views:
        penalty.buffers.assign(field, state[field])
    return penalty
