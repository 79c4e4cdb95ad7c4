"""SOAP (Vyas et al., 2024) for convolution kernels, beside Adam for the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._base.checks import check_number
from .._stored.pickles import public
from .._stored.states import State

# The decays of the gradient's mean and of its second moments.
_ADAM_DECAYS, _KERNEL_DECAYS = (0.9, 0.999), (0.95, 0.98)
_EPSILON = 1e-8
# A change of basis leaves rounding errors where the gradient has nothing. Below this
# share of a kernel's largest, a root mean square is not scaled up to a whole step.
_ROUNDING_FLOOR = 1e-4
# Adam's options, which this lacks, and the value at which each does nothing.
_ADAM_OPTIONS = {
    "weight_decay": 0,
    "maximize": False,
    "amsgrad": False,
    "betas": None,
    "eps": None,
}

# The first bases rest on few gradients, so they are renewed sooner, and a kernel's
# rate rises linearly meanwhile.
_EARLY_RENEWALS, _RENEWAL_INTERVAL, _WARM_UP_STEPS = (1, 3, 10, 20), 40, 20


def _is_kernel(parameter: Tensor) -> bool:
    return parameter.ndim == 4


def _eigenvectors(moments: Tensor) -> Tensor:
    # Single precision can fail to converge when many channels have no gradient.
    # A diverged gradient reaches the weights through the mean, as it does with Adam.
    finite = moments.cpu().double().nan_to_num(0, 0, 0)  # some devices lack doubles
    return torch.linalg.eigh(finite).eigenvectors.to(moments.dtype).to(moments.device)


def _renew_bases(state: State) -> None:
    """Find new eigenbases, and carry the mean squares over as variances."""
    rows, columns = (_eigenvectors(state[f"{s}_moments"]) for s in ("row", "column"))
    if "row_basis" in state:
        left, right = rows.T @ state["row_basis"], state["column_basis"].T @ columns
        carried = left.square() @ state["mean_square"] @ right.square()
        # That takes the old coordinates as uncorrelated. The mean shows where they
        # were not: by Cauchy-Schwarz, its square is at most this multiple of the other.
        first, second = _KERNEL_DECAYS
        most = (1 - first) ** 2 / ((1 - second) * (1 - first**2 / second))
        least = (rows.T @ state["mean"] @ columns).square() / most
        state["mean_square"] = torch.maximum(carried, least)
    state["row_basis"], state["column_basis"] = rows, columns


def _adam_direction(
    state: dict[str, Any],
    mean: Tensor,
    gradient: Tensor,
    decays: tuple[float, float],
    floor: float = 0,
) -> Tensor:
    """Divide ``mean`` by the gradient's root mean square, both without their bias."""
    state["mean_square"].lerp_(gradient.square(), 1 - decays[1])
    mean_bias, square_bias = (1 - decay ** state["step"] for decay in decays)
    scale = (state["mean_square"] / square_bias).sqrt_()
    if floor:
        scale = torch.maximum(scale, floor * scale.max())
    return mean / scale.add_(_EPSILON).mul_(mean_bias)


def _kernel_direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
    """Compute Adam's direction in the eigenbases of the matrix's rows and columns."""
    step, (mean_decay, square_decay) = state["step"], _KERNEL_DECAYS
    for side, matrix in ("row", gradient), ("column", gradient.T):
        if step == 1:
            state[f"{side}_moments"] = matrix @ matrix.T
        else:
            state[f"{side}_moments"].addmm_(
                matrix, matrix.T, beta=square_decay, alpha=1 - square_decay
            )
    if step in _EARLY_RENEWALS or step % _RENEWAL_INTERVAL == 0:
        _renew_bases(state)
    rows, columns = state["row_basis"], state["column_basis"]
    mean = state["mean"].lerp_(gradient, 1 - mean_decay)
    direction = _adam_direction(
        state,
        rows.T @ mean @ columns,
        rows.T @ gradient @ columns,
        _KERNEL_DECAYS,
        _ROUNDING_FLOOR,
    )
    return rows @ direction @ columns.T


def _check_options(group: dict[str, Any]) -> None:
    for name, neutral in _ADAM_OPTIONS.items():
        if group.get(name, neutral) != neutral:
            raise ValueError(
                f"ConvSOAP has no option {name}: a group may set lr and kernel_factor"
            )


@public
class ConvSOAP(torch.optim.Optimizer):
    """An optimizer with which a small CNN learns more in a step than with Adam.

    A kernel, which is any parameter with four dimensions, is read as a matrix with a
    row for each output channel. It takes Adam's step in the coordinates in which its
    recent gradients are uncorrelated. All other parameters take Adam's own step. One
    parameter group can hold both kinds, as Avalanche's ``reset_optimizer_state``
    requires. Memory grows with the square of a kernel's inputs, so it is slow for
    wide networks.

    :param params: parameters or groups, as for torch's optimizers.
    :param lr: Adam's learning rate.
    :param kernel_factor: the rate of kernels, as a multiple of ``lr``.
    :raises ValueError: if no parameter is a kernel, one is complex, or a group has
        another of Adam's options, such as ``weight_decay``.

    Example::

        network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten())
        optimizer = ConvSOAP(network.parameters())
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
                "ConvSOAP needs a model with 2-D convolutions: none of these "
                "parameters has four dimensions, so use Adam"
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as torch's optimizers do."""
        _check_options(param_group)
        super().add_param_group(param_group)
        if any(parameter.is_complex() for parameter in param_group["params"]):
            self.param_groups.pop()
            raise ValueError("ConvSOAP does not take complex parameters: use Adam")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            _check_options(group)
            rate, factor = float(group["lr"]), float(group["kernel_factor"])
            for parameter in group["params"]:
                if parameter.grad is not None:
                    with torch.autocast(parameter.device.type, enabled=False):
                        self._update(parameter, rate, factor)
        return loss

    def _update(self, parameter: Any, rate: float, kernel_factor: float) -> None:
        state, gradient = self.state[parameter], parameter.grad
        if _is_kernel(parameter):
            gradient = gradient.flatten(1)
        if not state:
            state["step"] = 0
            state["mean"] = torch.zeros_like(gradient)
            state["mean_square"] = torch.zeros_like(gradient)
        state["step"] += 1
        if _is_kernel(parameter):
            direction = _kernel_direction(state, gradient).reshape(parameter.shape)
            rate *= kernel_factor * min(1, state["step"] / _WARM_UP_STEPS)
        else:
            mean = state["mean"].lerp_(gradient, 1 - _ADAM_DECAYS[0])
            direction = _adam_direction(state, mean, gradient, _ADAM_DECAYS)
        parameter.sub_(direction, alpha=rate)
