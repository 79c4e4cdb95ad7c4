"""When each equation runs: the life of a task, and of each of its steps.

A driver calls the steps in this order. ``any_loop`` is one driver, and the Avalanche
plugins are the other::

    _begin_task
        _new_gradient, which the driver fills;  _before_move;  _after_move;  ...
    _end_task
"""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from enum import Enum, auto
from itertools import compress
from typing import Any, Callable, Container, Mapping, Sequence

import torch
from torch import Tensor, nn

from .checks import check_number, check_stamp, stamp
from .equations import Importance, Scalar
from .gradient import StepGradient
from .parameters import as_real, check_shapes, refuse_sharded, tracked
from .protection import add_protection

# From whether it is the exact one, and the number of samples, to F by name.
PerSampleFisher = Callable[[bool, int], Mapping[str, Tensor]]


class Phase(Enum):
    """What an exception would interrupt."""

    BETWEEN_STEPS = auto()
    OPTIMIZER_MOVING = auto()
    UPDATING_WINDOW = auto()


class Regulariser(ABC):
    """Adds λ Σ Ω (θ − θ*)² to the loss. Subclasses say what Ω is."""

    _kind: str  # names the format of the state
    _fields: Sequence[str]  # what Importance has to track
    _lambda_name: str  # the attribute that holds λ

    def _reset(self) -> None:
        self._state = Importance(self._fields)
        self._task_key: list[int] | None = None  # of the task that is open
        self._parts = 0  # of that task, if it comes in parts
        self._shapes: dict[str, list[int]] = {}  # of the model as last seen
        self._verified = True  # whether the state is known to fit the model
        self._moved_parameters: dict[str, int] = {}
        self._phase = Phase.BETWEEN_STEPS
        self._penalty: Scalar = 0.0
        self._protection: Importance | None = None  # its Ω has its strength in it
        self._lambdas: list[float] = []  # chosen for each task, if λ is "auto"
        self._release_model()

    @abstractmethod
    def _window_is_full(self) -> bool:
        """Whether the window ends with this step."""

    @abstractmethod
    def _use_window(self) -> None:
        """Update F and the score from the window."""

    @abstractmethod
    def _omega(self, per_sample_fisher: PerSampleFisher | None) -> Tensor:
        """Ω, flat, at the end of a task."""

    def _on_first_use(self, names: set[str]) -> None:  # noqa: B027
        """Runs when parameters get their first gradient of a task."""

    def _check_lambda(self, value: Any) -> float | str:
        if isinstance(value, str) and value == "auto":
            raise ValueError(
                f"{self._lambda_name}='auto' needs a training that it can repeat, and "
                f"so is for the plugins alone"
            )
        return check_number(self._lambda_name, value)

    def _may_grow(self, model: nn.Module) -> Container[int]:
        """The ``id`` of each parameter that may be larger than a loaded state says."""
        return ()

    # ------------------------------------------------------------------ reading

    @property
    def importance(self) -> dict[str, Tensor]:
        """A copy of Ω by parameter name, as of the end of the last task."""
        roots = self._state.buffers.views["sqrt_importance"]
        return {name: root.square() for name, root in roots.items()}

    def penalty(self, model: nn.Module | None = None) -> float:
        """λ Σ Ω (θ − θ*)², and the term of any protection.

        :param model: the weights to evaluate it at. Without it, the value is the one
            in the loss of the latest training step.
        """
        if model is None:
            return float(self._penalty)
        terms = self._penalty_terms()
        return sum((strength * _penalty_at(own, model) for own, strength in terms), 0.0)

    @property
    def _lambda(self) -> float:
        given = getattr(self, self._lambda_name)
        return [0.0, *self._lambdas][-1] if isinstance(given, str) else given

    def _penalty_terms(self) -> list[tuple[Importance, float]]:
        """Each Σ Ω (θ − θ*)² in the loss, with its weight."""
        terms = (
            [(self._state, self._lambda)] if self._state.tasks and self._lambda else []
        )
        return terms if self._protection is None else [*terms, (self._protection, 1.0)]

    def _protect(
        self,
        model: nn.Module,
        fisher: Callable[[], Mapping[str, Tensor]],
        strength: float,
    ) -> None:
        strength = check_number("strength", strength)
        refuse_sharded(model)
        protection = self._protection or Importance(())
        add_protection(protection, as_real(tracked(model)), fisher(), strength)
        self._protection = protection
        if not self._shapes:
            self._bind(model)
        self._release_model()

    # ------------------------------------------------------------------ the model

    def _verify(self, model: nn.Module) -> None:
        """Check a state that was loaded without its model."""
        if not self._verified:
            check_shapes(model, self._shapes, self._may_grow(model))
            self._verified = True

    def _release_model(self) -> None:
        """Between tasks, nothing here keeps a model alive or ties it to a copy."""
        self._parameters: dict[str, nn.Parameter] = {}
        self._optimized: dict[str, nn.Parameter | None] = {}
        self._optimizer_contents: list[Any] | None = None
        self._gradient: StepGradient | None = None
        self._bind_states({})

    def _bind_states(self, values: Mapping[str, Tensor]) -> None:
        self._state.bind(values)
        if self._protection is not None:
            self._protection.bind(values)

    def _bind(self, model: nn.Module) -> None:
        self._parameters = tracked(model, self._state.buffers.templates)
        values = as_real(self._parameters)
        self._bind_states(values)
        self._shapes = {name: list(value.shape) for name, value in values.items()}
        self._optimizer_contents = None

    def _follow(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Notice parameters that have appeared, grown or moved since the last step."""
        # Far quicker than walking the model, and shows any change that can train.
        contents = [
            (id(p), p.requires_grad, p.dtype, p.device, p.size())
            for group in optimizer.param_groups
            for p in group["params"]
        ]
        if contents != self._optimizer_contents:
            self._bind(model)
            self._optimizer_contents = contents
            # No zero_grad() clears the others, so their .grad is a sum over steps.
            held = {entry[0] for entry in contents}
            optimized = {
                name: parameter if id(parameter) in held else None
                for name, parameter in self._parameters.items()
            }
            if [*map(id, optimized.values())] != [*map(id, self._optimized.values())]:
                self._gradient = None  # it was being collected for other parameters
            self._optimized = optimized

    # ------------------------------------------------------------------ a task

    @torch.no_grad()
    def _begin_task(self, model: nn.Module, task_key: list[int]) -> None:
        """Go on with the open task if it has this key, or else end that one first."""
        refuse_sharded(model)
        if task_key != self._task_key:
            self._end_task(model)
        self._bind(model)
        states = filter(None, (self._state, self._protection))
        is_away = map(any, zip(*(state.displaced() for state in states)))
        displaced = compress(self._parameters, is_away)
        self._moved_parameters = {
            n: self._moved_parameters.get(n, 0) for n in displaced
        }
        self._task_key = task_key

    @torch.no_grad()
    def _end_task(
        self, model: nn.Module, per_sample_fisher: PerSampleFisher | None = None
    ) -> None:
        """Set Ω and θ*. A task without a step changes nothing."""
        state = self._state
        if not state.task_steps:
            return
        self._bind(model)
        self._close_window()
        if state.tasks and self._lambda and state.diverged():
            warnings.warn(
                f"training diverged with {self._lambda_name}={self._lambda:g}: the "
                f"protected weights are huge or not finite. Lower {self._lambda_name} "
                f"or the learning rate.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._consolidate(model, per_sample_fisher)
        state.count_task()
        self._task_key = None

    @torch.no_grad()
    def _consolidate(
        self, model: nn.Module, per_sample_fisher: PerSampleFisher | None
    ) -> None:
        self._bind(model)
        self._state.consolidate(self._omega(per_sample_fisher))

    @torch.no_grad()
    def _close_window(self) -> None:
        if self._state.window_steps:
            self._phase = Phase.UPDATING_WINDOW
            self._use_window()
            self._state.clear_window()
            self._phase = Phase.BETWEEN_STEPS

    @torch.no_grad()
    def _recover(self) -> None:
        """Put the state in order after an exception in the middle of a step."""
        if self._phase is Phase.UPDATING_WINDOW:
            self._state.clear_window()
        elif self._phase is Phase.OPTIMIZER_MOVING:
            self._state.after_move()
        self._gradient, self._phase = None, Phase.BETWEEN_STEPS

    # ------------------------------------------------------------------ a step

    def _new_gradient(self) -> StepGradient:
        terms = self._penalty_terms()
        return StepGradient(self._state, self._optimized, terms, self._moved_parameters)

    @torch.no_grad()
    def _before_move(self) -> None:
        """Count the step, unless it has no gradient."""
        gradient, state = self._gradient, self._state
        if gradient is None or gradient.loss_scale is None:
            return
        self._phase = Phase.UPDATING_WINDOW
        state.accept_gradient(gradient.loss_scale)
        if not gradient.used <= state.used:
            self._on_first_use(gradient.used - state.used)
            state.used |= gradient.used
        state.before_move()
        self._phase = Phase.OPTIMIZER_MOVING

    @torch.no_grad()
    def _after_move(self) -> None:
        if self._phase is not Phase.OPTIMIZER_MOVING:
            return
        self._phase, self._gradient = Phase.UPDATING_WINDOW, None
        self._state.after_move()
        self._phase = Phase.BETWEEN_STEPS
        if self._window_is_full():
            self._close_window()

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> dict[str, Any]:
        """What has been learnt, as tensors and numbers, without the arguments."""
        if self._phase is not Phase.BETWEEN_STEPS:
            self._recover()
        return {
            **stamp(self._kind),
            **self._state.state_dict(),
            "task": self._task_key,
            "parts": self._parts,
            "shapes": dict(self._shapes),
            "pulled": dict(self._moved_parameters),
            "penalty": float(self._penalty),
            "lambdas": list(self._lambdas),
            "protection": self._protection and self._protection.state_dict(),
        }

    def load_state_dict(
        self, state: Mapping[str, Any], model: nn.Module | None = None
    ) -> None:
        """Restore what :meth:`state_dict` returned.

        :param model: checked against the state now. Without it, the model is checked
            when training starts.
        :raises ValueError: naming the parameter, if the state is another model's.
        """
        check_stamp(state, self._kind)
        if model is not None:
            check_shapes(model, state["shapes"], self._may_grow(model))
        self._reset()
        self._state.load_state_dict(state)
        self._lambdas = list(state.get("lambdas", ()))
        if state.get("protection"):
            self._protection = Importance(())
            self._protection.load_state_dict(state["protection"])
        self._task_key, self._parts = state["task"], state["parts"]
        self._shapes, self._verified = dict(state["shapes"]), model is not None
        self._moved_parameters, self._penalty = dict(state["pulled"]), state["penalty"]

    def __getstate__(self) -> dict[str, Any]:
        # Pickle would store a whole flat buffer again for each view of it.
        blank = object.__new__(type(self))
        blank._reset()
        arguments = {k: v for k, v in vars(self).items() if k not in vars(blank)}
        return {**arguments, "_verified": self._verified, "_saved": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self.load_state_dict(pickled.pop("_saved"))
        self.__dict__.update(pickled)


@torch.no_grad()
def _penalty_at(own: Importance, model: nn.Module) -> float:
    state = Importance(())  # apart from ours, which must not follow this model
    state.buffers.fit(own.buffers.templates)
    for field in "anchor", "sqrt_importance":
        state.buffers.assign(field, own.buffers.views[field])
    state.bind(as_real(tracked(model, state.buffers.templates)))
    return float(state.penalty())
