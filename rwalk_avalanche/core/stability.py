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

from .binding import Binding
from .gradient import Terms
from .kronecker.held_layer import HeldLayer
from .kronecker.penalty import KroneckerPenalty
from .kronecker.stiffness import LayerStiffness
from .parameters import real_view
from .penalty import Penalty

PLAIN_DESCENT = (SGD, ASGD)


class StepLimit:
    """The curvature of these bound terms, for the weights that the optimizer has."""

    def __init__(self, terms: Terms, binding: Binding) -> None:
        self.terms = list(terms)
        self._diagonal_terms: list[tuple[Penalty, float]] = []
        by_layer: dict[str, list[tuple[HeldLayer, float]]] = defaultdict(list)
        for penalty, weight in terms:
            if isinstance(penalty, KroneckerPenalty):
                for name, held in penalty.held_layers.items():
                    by_layer[name].append((held, weight))
                penalty = penalty.rest
            self._diagonal_terms.append((penalty, weight))
        pairs = zip(binding.names, binding.optimized)
        moved = {id(p): (n, p) for n, p in pairs if p is not None and p.requires_grad}
        largest = {
            key: float(self._diagonal(name).max()) if parameter.numel() else 0.0
            for key, (name, parameter) in moved.items()
        }
        self._layers = []
        for own in by_layer.values():
            keys = moved.keys() & map(id, own[0][0].parameters)
            if keys:
                diagonal = max(largest.pop(key, 0) for key in keys)
                self._layers.append(LayerStiffness(own, diagonal, keys))
        self._others = [(*moved[key], most) for key, most in largest.items() if most]

    def _diagonal(self, name: str) -> torch.Tensor:
        held = ((own, w) for own, w in self._diagonal_terms if name in own.anchor)
        return sum((w * own.diagonal(name) for own, w in held), torch.zeros(()))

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
