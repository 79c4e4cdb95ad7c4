"""A model's parameters, as one optimizer trains them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer


def _contents(optimizer: Optimizer) -> list[Any]:
    """Far quicker than walking the model, and shows any change that can train."""
    return [
        (id(p), p.requires_grad, p.dtype, p.device, p.size(), group.get("maximize"))
        for group in optimizer.param_groups
        for p in group["params"]
    ]


class Binding:
    """Which of the tracked parameters the optimizer has, and in which group.

    :ivar optimized: in the order of ``names``, with None for the parameters that it
        lacks. No ``zero_grad()`` clears those, so their ``.grad`` is a sum over steps.
    :ivar maximised: the names of those for which it climbs the gradient.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], optimizer: Optimizer
    ) -> None:
        self._contents = _contents(optimizer)
        maximises = {entry[0]: bool(entry[-1]) for entry in self._contents}
        self.names = list(parameters)
        self.optimized = [
            parameter if id(parameter) in maximises else None
            for parameter in parameters.values()
        ]
        self.maximised = [n for n, p in parameters.items() if maximises.get(id(p))]
        self.has_complex = any(p.is_complex() for p in parameters.values())

    def is_current(self, optimizer: Optimizer) -> bool:
        """Whether no parameter has appeared, grown or moved since this was made."""
        return _contents(optimizer) == self._contents

    def has_same_parameters(self, other: Binding) -> bool:
        """Whether a gradient that was begun under ``other`` can go on under this."""
        return [*map(id, self.optimized)] == [*map(id, other.optimized)]
