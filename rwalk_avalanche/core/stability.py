"""Keeping SGD from overshooting where a protected model's penalty is stiff.

Along a weight on which the penalty has curvature k, SGD at rate r swings past the
anchor once r·k > 1, and diverges once r·k > 2. Such a weight takes the rate 1 / k,
which reaches the minimum in one step. All others keep their step, and the minimum of
the penalised loss stays where it is. Adam and its kin limit their own steps.

Without ``protect``, the step is exactly the optimizer's on eq. 8, at any λ.
"""

from __future__ import annotations

import torch
from torch.optim import ASGD, SGD, Optimizer

from .binding import Binding
from .gradient import Terms

PLAIN_DESCENT = (SGD, ASGD)


def largest_diagonals(terms: Terms, binding: Binding) -> list[dict[str, float]]:
    """For each term, the largest entry of Ω by parameter."""
    names = [n for n, p in zip(binding.names, binding.optimized) if p is not None]
    return [
        {
            n: float(penalty.diagonal(n).max())
            for n in names
            if penalty.anchor[n].numel()
        }
        for penalty, _ in terms
    ]


@torch.no_grad()
def limit_stiff_steps(
    optimizer: Optimizer,
    binding: Binding,
    terms: Terms,
    largest: list[dict[str, float]],
    times_added: int,
) -> None:
    """Divide ``.grad`` by r·k wherever that is above 1."""
    rates = {
        id(parameter): 2 * times_added * float(group["lr"])
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    for name, parameter in zip(binding.names, binding.optimized):
        if parameter is None or parameter.grad is None or name not in largest[0]:
            continue
        weights = [rates[id(parameter)] * weight for _, weight in terms]
        if sum(weight * own[name] for weight, own in zip(weights, largest)) <= 1:
            continue
        diagonals = (penalty.diagonal(name) for penalty, _ in terms)
        stiffness = torch.stack([*map(torch.mul, diagonals, weights)]).sum(0)
        gradient = parameter.grad
        gradient = torch.view_as_real(gradient) if gradient.is_complex() else gradient
        gradient.mul_(stiffness.clamp_(min=1).reciprocal_())
