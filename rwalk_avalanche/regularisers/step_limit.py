"""Keeping SGD from overshooting where a protection or a Kronecker penalty is stiff.

Along a weight on which the penalty has curvature k, SGD at rate r swings past the
anchor once r·k > 1, and diverges once r·k > 2. Such a weight takes the rate 1 / k,
which reaches the minimum in one step. All others keep their step, and the minimum of
the penalised loss stays where it is. Adam and its kin limit their own steps.

In a Kronecker-factored layer, directions take the place of weights. With a diagonal
penalty and no ``protect``, the step is exactly the optimizer's on eq. 8, at any λ.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch.optim import ASGD, SGD, Optimizer

from .._base.parameters import real_view
from .gradient import Binding, Terms
from .penalties.diagonal import Penalty
from .penalties.held_layer import HeldLayer
from .penalties.stiffness import LayerStiffness

PLAIN_DESCENT = (SGD, ASGD)


class StepLimit:
    """The curvature of these bound terms, for the weights that the optimizer has."""

    def __init__(self, terms: Terms, binding: Binding) -> None:
        self.terms = list(terms)
        self._diagonal_terms: list[tuple[Penalty, float]] = []
        by_layer: dict[str, list[tuple[HeldLayer, float]]] = defaultdict(list)
        for penalty, weight in terms:
            for name, layer in penalty.held_layers.items():
                by_layer[name].append((layer, weight))
            self._diagonal_terms.append((penalty.diagonal_part, weight))
        pairs = zip(binding.names, binding.optimized)
        moved = {id(p): (n, p) for n, p in pairs if p is not None and p.requires_grad}
        largest = {
            key: float(self._diagonal(name).max()) if parameter.numel() else 0.0
            for key, (name, parameter) in moved.items()
        }
        self._layers = []
        for layer_terms in by_layer.values():
            layer, _ = layer_terms[0]
            if keys := moved.keys() & map(id, layer.parameters):
                diagonal = max(largest.pop(key, 0) for key in keys)
                self._layers.append(LayerStiffness(layer_terms, diagonal, keys))
        self._others = [(*moved[key], most) for key, most in largest.items() if most]

    def _diagonal(self, name: str) -> torch.Tensor:
        parts = (
            weight * penalty.diagonal(name)
            for penalty, weight in self._diagonal_terms
            if name in penalty.anchor
        )
        return sum(parts, torch.zeros(()))

    def apply(self, optimizer: Optimizer, times_added: int) -> None:
        """Divide ``.grad`` by r·k wherever that is above 1."""
        rates = {
            id(parameter): 2 * times_added * float(group["lr"])
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        for layer in self._layers:
            layer.limit(rates)
        for name, parameter, largest in self._others:
            rate, gradient = rates[id(parameter)], parameter.grad
            if gradient is not None and rate * largest > 1:
                shares = self._diagonal(name).mul_(rate).clamp_(min=1).reciprocal_()
                real_view(gradient).mul_(shares)
