"""Reading g, and adding the penalty's gradient, at the start of ``optimizer.step``."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.gradient import StepGradient
from ..core.regulariser import Regulariser


@contextmanager
def regularised_steps(
    regulariser: Regulariser, model: nn.Module, optimizer: Optimizer
) -> Iterator[None]:
    """Drive the regulariser from each step that the optimizer takes in the block."""
    hooks = _StepHooks(regulariser, model)
    before = optimizer.register_step_pre_hook(hooks.before_step)
    with before, optimizer.register_step_post_hook(hooks.after_step):
        yield


class _StepHooks:
    def __init__(self, regulariser: Regulariser, model: nn.Module) -> None:
        self._regulariser, self._model = regulariser, model
        self._is_stepping = False
        self._inner_steps = 0  # calls of step() from inside step(), as a subclass makes

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._is_stepping and _is_inside_step(optimizer):
            self._inner_steps += 1
            return None
        self._is_stepping, self._inner_steps = True, 0
        self._regulariser.gradient = None  # of a step that raised, or was skipped
        gradient = self._regulariser.step_gradient(self._model, optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._regularise(optimizer, gradient)
            return None
        penalised = partial(self._run_closure, optimizer, gradient, closure)
        if len(args) > 1:
            return (args[0], penalised, *args[2:]), kwargs
        return args, {**kwargs, "closure": penalised}

    def _run_closure(
        self, optimizer: Optimizer, gradient: StepGradient, closure: Callable[[], Any]
    ) -> Any:
        loss = closure()
        self._regularise(optimizer, gradient)
        is_number = isinstance(loss, (Tensor, float))
        return gradient.penalised(loss) if is_number else loss

    def _regularise(self, optimizer: Optimizer, gradient: StepGradient) -> None:
        # GradScaler leaves it to a fused optimizer to unscale, or to skip the step.
        if getattr(optimizer, "found_inf", False):
            return
        scale = getattr(optimizer, "grad_scale", None)
        scale = 1.0 if scale is None else scale
        is_first = gradient.loss_scale is None  # L-BFGS calls its closure as it moves
        if is_first:
            gradient.read(scale)
        gradient.penalise(scale)
        if is_first:
            self._regulariser.before_step(optimizer)
        self._regulariser.latest_penalty = gradient.penalty

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._inner_steps:
            self._inner_steps -= 1
        else:
            self._is_stepping = False
            self._regulariser.after_step()


def _is_inside_step(optimizer: Optimizer) -> bool:
    """Whether this step was called by another, rather than after one that raised."""
    return any(
        frame.f_code.co_name == "step" and frame.f_locals.get("self") is optimizer
        for frame, _ in traceback.walk_stack(None)
    )
