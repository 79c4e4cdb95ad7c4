"""The core of the three regularisers: when, in Avalanche's loop, each update runs."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from itertools import compress
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from .checks import check_stamp, stamp
from .experiences import count_part, ends_task, identity
from .importance import Importance, Scalar
from .ordering import OrderFreePlugin
from .parameters import as_real, check_parallelism, check_shapes, tracked
from .step import Step


class Regulariser(OrderFreePlugin):
    """Adds λ Σ Ω (θ − θ*)² to the loss. Subclasses say what Ω is."""

    _kind: str  # names the format of the state
    _fields: Sequence[str]  # what Importance has to track
    _lambda_name: str  # the attribute that holds λ

    def __init__(self) -> None:
        super().__init__()
        self._reset()

    def _reset(self) -> None:
        self._state = Importance(self._fields)
        self._task: list[int] | None = None  # the one that is open
        self._parts = 0
        self._shapes: dict[str, list[int]] = {}  # of the model as last seen
        self._verified = True  # whether the state is known to fit the model
        self._params: dict[str, nn.Parameter] = {}  # only while an experience trains
        self._optimized: list[Any] | None = None  # the optimizer's, as last bound
        self._pulled: dict[str, int] = {}
        self._step: Step | None = None
        self._moving = False  # the optimizer's step is under way
        self._updating = False  # the window is half-way through an update
        self._penalty: Scalar = 0.0

    @abstractmethod
    def _window_is_full(self) -> bool:
        """Whether the window ends with this step."""

    @abstractmethod
    def _use_window(self) -> None:
        """Update F and the score from the window."""

    @abstractmethod
    def _omega(self, strategy: Any) -> Tensor:
        """Ω, flat, at the end of a task. ``strategy`` is None if its data is gone."""

    def _start_task(self) -> None:
        """Runs at the first step of a task."""

    # ------------------------------------------------------------------ reading

    @property
    def importance(self) -> dict[str, Tensor]:
        """A copy of Ω by parameter name, as of the end of the last task."""
        return {n: r.square() for n, r in self._state.buffers.views["root"].items()}

    def penalty(self, model: nn.Module | None = None) -> float:
        """λ Σ Ω (θ − θ*)².

        :param model: the weights to evaluate it at. Without it, the value is the one
            in the loss of the latest training step.
        """
        if model is None:
            return float(self._penalty)
        with torch.no_grad():
            state = Importance(())  # apart from ours, which must not follow this model
            state.buffers.fit(self._state.buffers.slots)
            for field in "anchor", "root":
                state.buffers.assign(field, self._state.buffers.views[field])
            state.bind(as_real(tracked(model, state.buffers.slots)))
            return self._lambda * float(state.penalty())

    @property
    def _lambda(self) -> float:
        return getattr(self, self._lambda_name)

    # ------------------------------------------------------------------ a task

    def _bind(self, model: nn.Module) -> None:
        self._params = tracked(model, self._state.buffers.slots)
        values = as_real(self._params)
        self._state.bind(values)
        self._shapes = {name: list(p.shape) for name, p in values.items()}
        self._optimized = None

    def before_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if not self._verified:
            check_shapes(strategy.model, self._shapes)
            self._verified = True

    @torch.no_grad()
    def _last_before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._recover()
        self._parts = count_part(strategy.experience, self._parts)
        self._bind(strategy.model)
        task = identity(strategy.experience)
        if self._parts == 1:
            check_parallelism(strategy.model)
            self._close_window()  # of an interrupted experience
            if task != self._task:
                self._consolidate(None)
            away = compress(self._params, self._state.displaced())
            self._pulled = {name: self._pulled.get(name, 0) for name in away}
        self._task = task

    @torch.no_grad()
    def _first_after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._recover()
        if ends_task(strategy.experience, self._parts):
            self._bind(strategy.model)
            self._close_window()
            self._consolidate(strategy)

    @torch.no_grad()
    def _last_after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super()._last_after_training_exp(strategy)
        if self._task is None:  # again, in case another plugin has changed θ since
            self._bind(strategy.model)
            self._state.set_anchor()
        self._params, self._optimized = {}, None
        self._state.bind({})

    def _consolidate(self, strategy: Any) -> None:
        """End the open task. One without a step changes nothing."""
        state = self._state
        if not state.task_steps:
            return
        if state.tasks and self._lambda and state.diverged():
            warnings.warn(
                f"training diverged with {self._lambda_name}={self._lambda:g}: the "
                f"protected weights are huge or not finite. Lower {self._lambda_name} "
                f"or the learning rate.",
                RuntimeWarning,
                stacklevel=2,
            )
        state.consolidate(self._omega(strategy))
        state.set_anchor()
        self._task = None

    def _close_window(self) -> None:
        if self._state.window_steps:
            self._updating = True
            self._use_window()
            self._state.clear_window()
            self._updating = False

    @torch.no_grad()
    def _recover(self) -> None:
        """Put the state in order after an exception in the middle of a step."""
        if self._updating:
            self._state.clear_window()
        elif self._moving:
            self._state.after_move()
        self._step, self._moving, self._updating = None, False, False

    # ------------------------------------------------------------------ a step

    def after_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._optimized = None  # evaluation grows heads behind the optimizer's back

    def _last_before_backward(self, strategy: Any, **kwargs: Any) -> None:
        # Far quicker than walking the model, and shows any change that can train.
        optimized = [
            (id(p), p.requires_grad, p.dtype, p.device, p.size())
            for group in strategy.optimizer.param_groups
            for p in group["params"]
        ]
        if optimized != self._optimized:
            self._bind(strategy.model)
            self._optimized = optimized
        strength = self._lambda if self._state.tasks else 0.0
        self._step = Step(
            self._state, self._params, strength, self._pulled, strategy.loss
        )

    def _first_after_backward(self, strategy: Any, **kwargs: Any) -> None:
        self._penalty = 0.0
        if self._step is not None:
            self._step.end_backward()
            if self._step.penalty is not None:
                self._penalty = self._step.penalty
                strategy.loss = strategy.loss + self._penalty

    @torch.no_grad()
    def _last_before_update(self, strategy: Any, **kwargs: Any) -> None:
        if self._step is None or self._step.scale is None:
            return
        self._updating = True
        first = not self._state.task_steps
        self._state.accept_gradient(self._step.scale)
        if first:
            self._start_task()
        self._state.before_move()
        self._moving, self._updating = True, False

    @torch.no_grad()
    def _first_after_update(self, strategy: Any, **kwargs: Any) -> None:
        if self._moving:
            self._moving, self._updating = False, True
            self._state.after_move()
            self._updating = False
            if self._window_is_full():
                self._close_window()
        self._step = None

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> dict[str, Any]:
        """What the plugin has learnt, as tensors and numbers, without its arguments."""
        if self._moving or self._updating:
            self._recover()
        return {
            **stamp(self._kind),
            **self._state.state_dict(),
            "task": self._task,
            "parts": self._parts,
            "shapes": dict(self._shapes),
            "pulled": dict(self._pulled),
            "penalty": float(self._penalty),
        }

    def load_state_dict(
        self, state: Mapping[str, Any], model: nn.Module | None = None
    ) -> None:
        """Restore what :meth:`state_dict` returned.

        :param model: checked against the state now. Without it, the strategy's model
            is checked when training starts.
        :raises ValueError: naming the parameter, if the state is another model's.
        """
        check_stamp(state, self._kind)
        if model is not None:
            check_shapes(model, state["shapes"])
        self._reset()
        self._state.load_state_dict(state)
        self._task, self._parts = state["task"], state["parts"]
        self._shapes, self._verified = dict(state["shapes"]), model is not None
        self._pulled, self._penalty = dict(state["pulled"]), state["penalty"]

    def __getstate__(self) -> dict[str, Any]:
        # Pickle would store a whole flat buffer again for each view of it.
        own = Regulariser.__new__(type(self))
        own._reset()
        arguments = {k: v for k, v in vars(self).items() if k not in vars(own)}
        return {**arguments, "_verified": self._verified, "_saved": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self.load_state_dict(pickled.pop("_saved"))
        self.__dict__.update(pickled)
