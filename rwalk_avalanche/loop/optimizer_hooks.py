"""Driving a regulariser from its optimizer's steps, and saving it with that."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.hooks import shadowed
from .._stored.states import State
from ..regularisers.gradient import StepGradient
from ..regularisers.session import TaskSession


@contextmanager
def regularised_steps(
    session: TaskSession, model: nn.Module, optimizer: Optimizer
) -> Iterator[None]:
    """Drive the regulariser from each step that the optimizer takes in the block."""
    hooks = _StepHooks(session, model)
    before = optimizer.register_step_pre_hook(hooks.before_step)
    with before, optimizer.register_step_post_hook(hooks.after_step):
        yield


class _StepHooks:
    def __init__(self, session: TaskSession, model: nn.Module) -> None:
        self._session, self._model = session, model
        self._is_stepping = False
        self._inner_steps = 0  # calls of step() from inside step(), as a subclass makes

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._is_stepping and _is_inside_step(optimizer):
            self._inner_steps += 1
            return None
        self._is_stepping, self._inner_steps = True, 0
        self._session.gradient = None  # of a step that raised, or was skipped
        gradient = self._session.step_gradient(self._model, optimizer)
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
            self._session.before_step(optimizer)
        self._session.regulariser.latest_penalty = gradient.penalty

    def after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._inner_steps:
            self._inner_steps -= 1
        else:
            self._is_stepping = False
            self._session.after_step()


def _is_inside_step(optimizer: Optimizer) -> bool:
    """Tell whether another step has called this one, and has not raised before it."""
    return any(
        frame.f_code.co_name == "step" and frame.f_locals.get("self") is optimizer
        for frame, _ in traceback.walk_stack(None)
    )


@contextmanager
def state_in_checkpoints(
    session: TaskSession, model: nn.Module, optimizer: Optimizer
) -> Iterator[None]:
    """Make the optimizer save and load the regulariser with itself, in the block.

    The entry stands among the parameters' states, where torch keeps it. So one that
    was loaded before the block is found too. The two methods are wrapped, since an
    optimizer that has its own need not call torch's hooks.
    """
    regulariser = session.regulariser
    prefix = f"rwalk_avalanche.{regulariser.method.kind}."
    save_optimizer, load_optimizer = optimizer.state_dict, optimizer.load_state_dict

    def our_keys(states: Mapping[Any, Any]) -> list[str]:
        """List the entries of this kind. Regularisers may share an optimizer."""
        return [k for k in states if isinstance(k, str) and k.startswith(prefix)]

    def restore(entry: State) -> None:
        # An optimizer that goes on from an earlier task does not undo that task's end.
        if entry["regulariser"]["tasks"] >= regulariser.statistics.tasks:
            session.load_state_dict(entry["regulariser"], model)
            session.rollback.steps.update(entry["steps_by_weights"])
            session.hold_layers(model)

    def state_dict(*args: object, **kwargs: object) -> State:
        saved = save_optimizer(*args, **kwargs)
        session.rollback.note_weights(model)
        states = dict(saved.get("state", {}))
        keys = (f"{prefix}{number}" for number in count())
        states[next(key for key in keys if key not in states)] = {
            "regulariser": regulariser.state_dict(),
            "steps_by_weights": dict(session.rollback.steps),
        }
        return {**saved, "state": states}

    def load_state_dict(state_dict: State, *args: object, **kwargs: object) -> None:
        states = dict(state_dict.get("state", {}))
        if not (keys := our_keys(states)):
            return load_optimizer(state_dict, *args, **kwargs)
        entry = states.pop(max(keys))  # the last block to begin is the first to load
        load_optimizer({**state_dict, "state": states}, *args, **kwargs)
        restore(entry)

    loaded: Any = optimizer.state
    if keys := our_keys(loaded):
        restore(loaded.pop(min(keys)))
    with shadowed(optimizer, state_dict=state_dict, load_state_dict=load_state_dict):
        yield
