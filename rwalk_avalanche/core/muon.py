"""Muon (Jordan et al., 2024) for convolution kernels, beside Adam for the rest."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from .checks import check_number

_MOMENTUM = 0.95
_ADAM_DECAYS, _ADAM_EPSILON = (0.9, 0.999), 1e-8

# The root mean square of a typical Adam step, in units of its rate (Liu et al., 2025).
_ADAM_STEP_SIZE = 0.2

# Five rounds of a·s + b·s³ + c·s⁵ take any s in [0.002, 1] into [0.68, 1.21].
_ROUNDS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


def orthogonalise(matrix: Tensor) -> Tensor:
    """``matrix`` with its singular values moved close to 1, by Newton-Schulz rounds."""
    if matrix.shape[0] > matrix.shape[1]:  # the smaller Gram matrix is less work
        return orthogonalise(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    matrix = torch.nn.functional.normalize(matrix, dim=(0, 1))  # type: ignore[arg-type]
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        higher_powers = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, higher_powers, matrix, beta=linear)
    return matrix


def _is_kernel(parameter: Tensor) -> bool:
    return parameter.ndim == 4


class ConvMuon(torch.optim.Optimizer):
    """An optimizer with which a small CNN learns more in a step than with Adam.

    A kernel, which is any parameter with four dimensions, moves along its Nesterov
    momentum, orthogonalised as a matrix with a row for each output channel. All other
    parameters take Adam's step. One parameter group can hold both kinds, as
    Avalanche's ``reset_optimizer_state`` requires.

    :param params: parameters or groups, as for torch's optimizers.
    :param lr: Adam's learning rate, which also scales the steps of kernels.
    :param kernel_factor: the size of a kernel's step against a typical one of Adam.
    :raises ValueError: if no parameter is a kernel.

    Example::

        network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten())
        optimizer = ConvMuon(network.parameters())
        network(torch.rand(4, 3, 8, 8)).square().mean().backward()
        optimizer.step()
    """

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, *, kernel_factor: float = 2.0
    ) -> None:
        defaults = {
            "lr": check_number("lr", lr),
            "kernel_factor": check_number("kernel_factor", kernel_factor),
        }
        super().__init__(params, defaults)
        if not any(_is_kernel(p) for g in self.param_groups for p in g["params"]):
            raise ValueError(
                "ConvMuon needs a model with 2-D convolutions: none of these "
                "parameters has four dimensions, so use Adam"
            )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if _is_kernel(parameter):
                    self._step_kernel(parameter, group["lr"] * group["kernel_factor"])
                else:
                    self._step_as_adam(parameter, group["lr"])
        return loss

    def _step_kernel(self, kernel: Any, rate: float) -> None:
        state = self.state[kernel]
        if not state:
            state["momentum"] = torch.zeros_like(kernel)
        momentum = state["momentum"].lerp_(kernel.grad, 1 - _MOMENTUM)
        direction = orthogonalise(kernel.grad.lerp(momentum, _MOMENTUM).flatten(1))
        # An orthogonal matrix has a root mean square of 1 / √(its longer side).
        size = rate * _ADAM_STEP_SIZE * math.sqrt(max(direction.shape))
        kernel.sub_(direction.reshape(kernel.shape), alpha=size)

    def _step_as_adam(self, parameter: Any, rate: float) -> None:
        state, gradient = self.state[parameter], parameter.grad
        if not state:
            state["step"] = 0
            state["mean"] = torch.zeros_like(parameter)
            state["mean_square"] = torch.zeros_like(parameter)
        state["step"] += 1
        state["mean"].lerp_(gradient, 1 - _ADAM_DECAYS[0])
        state["mean_square"].lerp_(gradient.square(), 1 - _ADAM_DECAYS[1])
        mean_bias, square_bias = (1 - decay ** state["step"] for decay in _ADAM_DECAYS)
        scale = (state["mean_square"] / square_bias).sqrt_().add_(_ADAM_EPSILON)
        parameter.addcdiv_(state["mean"], scale, value=-rate / mean_bias)
