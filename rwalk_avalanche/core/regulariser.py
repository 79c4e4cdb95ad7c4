"""When each equation runs: the life of a task, and of each of its steps.

A driver calls these in order. ``loop`` has one driver, and ``plugins`` the other::

    begin_task
        step_gradient, which the driver fills;  before_step;  after_step;  ...
    end_task
    release
"""

from __future__ import annotations

import warnings
from collections.abc import Container, Hashable, Mapping
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._stored.states import format_header, upgraded
from . import model_checks, restarts, stability
from .binding import Binding
from .checks import check_number
from .checksums import weights_checksum
from .earlier_states import EarlierStates
from .flat_buffers import Scalar
from .gradient import StepGradient, Terms
from .held_statistics import has_running_statistics, hold_running_statistics
from .hooks import CopyAlarm, OptimizerWatch, watch_saving_and_loading
from .methods import DrawSamples, Method
from .parameters import as_real, named_modules, solved_names, tracked
from .penalty import Penalty
from .protection import DEFAULT_STRENGTHS, diagonal_protection, kronecker_protection
from .running_statistics import RunningStatistics
from .samples import Samples


class Phase(Enum):
    """What an exception would interrupt."""

    BETWEEN_STEPS = auto()
    OPTIMIZER_MOVING = auto()
    UPDATING_WINDOW = auto()


class Regulariser:
    """Keeps running statistics, and adds a list of penalties to the loss.

    The first penalty is that of the tasks so far, which λ weighs. Each call of
    :meth:`protect` appends one, which has its strength in its Ω.
    """

    def __init__(self, method: Method) -> None:
        self.method = method
        self.statistics = RunningStatistics(method.fields)
        self.task_penalty = method.new_penalty()
        self.protections: list[Penalty] = []
        self.held_layers: set[str] = set()  # whose running statistics are protected
        self.lambdas: list[float] = []  # chosen for each task, if λ is "auto"
        self.task_key: list[int] | None = None  # of the task that is open
        self.chunks_seen = 0  # of that task, if it comes from an online stream
        self.latest_penalty: Scalar = 0.0
        self.is_verified = True  # whether the state is known to fit the model
        self.earlier_states = EarlierStates()
        self.phase = Phase.BETWEEN_STEPS
        self.gradient: StepGradient | None = None  # of the step under way
        self._shapes: dict[str, list[int]] = {}  # of the model as last seen
        self._moved_parameters: dict[str, int] = {}  # see StepGradient
        self._may_grow: Container[int] = ()  # see begin_task
        self._binding: Binding | None = None
        self._step_limit: stability.StepLimit | None = None
        self._penalty_before_end: Penalty | None = None
        self._is_task_checked = self._expects_change = False
        self._hooks = ExitStack()
        self._hooked_layers: set[str] = set()
        self._optimizers: OptimizerWatch | None = None
        self._ended_at: tuple[str, int] | None = None  # weights' checksum, and steps

    @property
    def penalties(self) -> list[Penalty]:
        """That of the tasks, and then the protections."""
        return [self.task_penalty, *self.protections]

    @property
    def strength(self) -> float:
        """λ for the task that is open."""
        given = self.method.strength
        return [0.0, *self.lambdas][-1] if isinstance(given, str) else given

    def terms(self) -> Terms:
        """Each penalty that is in the loss, with its weight."""
        strength = self.strength if self.statistics.tasks else 0
        own = [(self.task_penalty, strength)] if strength else []
        return [*own, *[(protection, 1.0) for protection in self.protections]]

    @torch.no_grad()
    def penalty_at(self, model: nn.Module) -> float:
        """The sum of the terms at this model's weights."""
        return sum((weight * own.value(model) for own, weight in self.terms()), 0.0)

    def protect(self, samples: Samples, strength: float | None) -> None:
        """Hold the model of ``samples`` near what it does on them now."""
        model = samples.model
        model_checks.refuse_sharded(model)
        if self.is_verified:
            self._follow_new_heads(model)
        make = kronecker_protection if self.method.is_kronecker else diagonal_protection
        if strength is None:
            strength = DEFAULT_STRENGTHS[self.task_penalty.kind]
        self.protections.append(make(samples, check_number("strength", strength)))
        if strength:
            self.held_layers |= _normalisations(model).keys()
        if self.is_verified:
            self._bind(model)
        self._unbind()
        self.hold_layers(model)

    # ------------------------------------------------------------------ the model

    def verify(self, model: nn.Module, may_grow: Container[int] = ()) -> None:
        """Check a state that was loaded without its model."""
        if not self.is_verified:
            anchor = self.task_penalty.anchor
            model_checks.check_shapes(model, self._shapes, anchor, may_grow)
            self.is_verified = True

    def attach(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Put the hooks of a task on the model, unless they are there."""
        if self._optimizers is None:
            self._optimizers = OptimizerWatch()
            self._hooks.callback(self._optimizers.close)
            self._hooks.enter_context(
                watch_saving_and_loading(
                    model,
                    on_save=lambda: self._note_saving(model),
                    on_load=lambda: setattr(self.earlier_states, "were_loaded", True),
                )
            )
        self._optimizers.own = optimizer
        self.hold_layers(model)

    def hold_layers(self, model: nn.Module) -> None:
        """While a task trains, keep the running statistics of the protected layers."""
        if self._optimizers is not None and self.held_layers != self._hooked_layers:
            layers, new = named_modules(model), self.held_layers - self._hooked_layers
            found = [layers[name] for name in new if name in layers]
            self._hooks.enter_context(hold_running_statistics(found))
            self._hooked_layers = set(self.held_layers)

    def release(self) -> None:
        """Between tasks, nothing here keeps a model alive or ties it to a copy."""
        self._recover()
        self._hooks.close()
        self._optimizers, self._hooked_layers = None, set()
        self._unbind()

    def _unbind(self) -> None:
        self._binding = self.gradient = self._step_limit = None
        self._bind_values({}, None)

    def _bind_values(
        self, values: Mapping[str, torch.Tensor], model: nn.Module | None
    ) -> None:
        self.statistics.bind(values)
        for penalty in self.penalties:
            penalty.bind(values, model)

    def _bind(self, model: nn.Module) -> dict[str, nn.Parameter]:
        parameters = tracked(model, self.statistics.buffers.templates)
        values = as_real(parameters)
        self._bind_values(values, model)
        self._shapes = {name: list(value.shape) for name, value in values.items()}
        return parameters

    @torch.no_grad()
    def _rebind(self, model: nn.Module, optimizer: Optimizer) -> Binding:
        """Follow parameters that have appeared, grown or moved."""
        self.attach(model, optimizer)
        if not self._is_task_checked:
            self._check_model(model)
        parameters, earlier = self._bind(model), self._binding
        self._binding, self._step_limit = Binding(parameters, optimizer), None
        if earlier is None or not self._binding.has_same_parameters(earlier):
            self.gradient = None  # it was being collected for other parameters
        if not self._is_task_checked and not self.statistics.task_steps:
            moved = {name for own in self.penalties for name in own.displaced_names()}
            self._moved_parameters = {
                name: self._moved_parameters.get(name, 0) for name in sorted(moved)
            }
        self._is_task_checked, self._expects_change = True, False
        return self._binding

    def expect_new_parameters(self) -> None:
        """Make the next step look at the model, even if the optimizer is unchanged."""
        self._expects_change = True

    def _check_model(self, model: nn.Module) -> None:
        """It waits for the task's first step, by when a trainer has loaded weights."""
        self._follow_new_heads(model)
        if protected := [n for own in self.protections for n in own.held_names(model)]:
            model_checks.check_protected(model, protected)
        if not self.statistics.task_steps:
            model_checks.check_anchor(model, self._latest_anchored())

    def _latest_anchored(self) -> Penalty:
        """Get the penalty whose anchor the weights are at, between tasks."""
        return self.task_penalty if self.statistics.tasks else self.penalties[-1]

    @torch.no_grad()
    def _follow_new_heads(self, model: nn.Module) -> None:
        """Let the state follow rows that have moved, and forget heads that are new."""
        if self.statistics.task_steps:
            return
        anchors = self._latest_anchored().anchor
        moves = restarts.moved_rows(model, anchors, self._may_grow)
        forgotten = {*restarts.replaced_weights(model, anchors), *solved_names(model)}
        forgotten |= {move.source for move in moves}
        if forgotten:
            self._bind(model)
            self.statistics.buffers.rearrange(moves, forgotten)
            for penalty in self.penalties:
                penalty.rearrange(model, moves, forgotten)

    # ------------------------------------------------------------------ a task

    @torch.no_grad()
    def begin_task(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        task_key: list[int],
        may_grow: Container[int] = (),
    ) -> None:
        """Go on with the open task if it has this key, or else end that one first.

        :param may_grow: the ``id`` of each parameter of a head that grows by itself.
        """
        self.release()
        self._may_grow = may_grow
        model_checks.refuse_sharded(model)
        self.forget_earlier_weights()
        if task_key != self.task_key:
            self.end_task(model)
        self._bind(model)
        self.task_key, self._is_task_checked, self._ended_at = task_key, False, None
        self.attach(model, optimizer)

    @torch.no_grad()
    def end_task(self, model: nn.Module, draw: DrawSamples | None = None) -> None:
        """Set Ω and θ*. A task without a step changes nothing.

        :param draw: gives samples of the task. Without it, the online F stands.
        """
        self._recover()
        if self._optimizers is not None:
            self._optimizers.check(model)
        statistics = self.statistics
        checksum = self.note_weights(model) if statistics.task_steps else ""
        if not statistics.task_steps:
            return
        self._bind(model)
        self.close_window()
        self._warn_of_divergence()
        self._consolidate(self.task_penalty, model, draw, task=statistics.tasks)
        self._ended_at = checksum, statistics.task_steps
        statistics.count_task()
        self.task_key, self._binding = None, None

    @torch.no_grad()
    def end_task_again(self, model: nn.Module, draw: DrawSamples) -> None:
        """Set Ω and θ* anew if the weights have changed since :meth:`end_task`."""
        ended_at, self._ended_at = self._ended_at, None
        if ended_at and (checksum := weights_checksum(model)) != ended_at[0]:
            if self._go_back(checksum, steps=ended_at[1]):
                self.end_task(model, draw)
            elif (earlier := self._penalty_before_end) is not None:
                self._consolidate(earlier, model, draw, task=self.statistics.tasks - 1)
            self._unbind()
        self.forget_earlier_weights()

    def _consolidate(
        self, earlier: Penalty, model: nn.Module, draw: DrawSamples | None, task: int
    ) -> None:
        self._bind(model)
        method, self._penalty_before_end = self.method, earlier
        self.task_penalty = method.consolidated(
            earlier, self.statistics, model, draw, task
        )
        if solved := solved_names(model):
            self.task_penalty.rearrange(model, [], solved)
        if method.is_kronecker and method.strength:  # the factors are of eval mode
            layers = _normalisations(model).items()  # one that never ran stays free
            self.held_layers |= {name for name, own in layers if own.running_mean.any()}

    def _warn_of_divergence(self) -> None:
        for penalty, _ in self.terms():
            if penalty.has_diverged():
                warnings.warn(
                    f"training diverged with {self.method.lambda_name}="
                    f"{self.strength:g}: the protected weights are huge or not finite. "
                    f"Lower the penalty's weight or the learning rate.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    @torch.no_grad()
    def close_window(self) -> None:
        """Use the steps of the window, however few."""
        if self.statistics.window_steps:
            self.phase = Phase.UPDATING_WINDOW
            self.method.use_window(self.statistics)
            self.statistics.clear_window()
            self.phase = Phase.BETWEEN_STEPS

    @torch.no_grad()
    def _recover(self) -> None:
        """Put the statistics in order after an exception in the middle of a step."""
        if self.phase is Phase.UPDATING_WINDOW:
            self.statistics.clear_window()
        elif self.phase is Phase.OPTIMIZER_MOVING:
            self.statistics.after_move()
        self.gradient, self.phase = None, Phase.BETWEEN_STEPS

    # ------------------------------------------------------------------ earlier weights

    def note_weights(
        self, model: nn.Module, *, keep: bool = False, pin: Hashable = None
    ) -> str:
        """Go back with the weights if they are earlier ones. Returns their checksum.

        :param keep: whether they may come back, so that the state must be kept.
        """
        if self.phase is not Phase.BETWEEN_STEPS:  # a closure has saved the weights
            return ""
        checksum = weights_checksum(model)
        self._go_back(checksum, self.statistics.task_steps)
        if keep:
            self.earlier_states.keep(
                lambda: [self.statistics.state_dict(), self.task_penalty.state_dict()],
                pin,
            )
        return checksum

    def _note_saving(self, model: nn.Module) -> CopyAlarm | None:
        """Keep the state with saved weights. A routine read keeps it only if copied."""
        states, steps = self.earlier_states, self.statistics.task_steps
        is_routine = states.is_routine_read(steps)
        self.note_weights(model, keep=not is_routine)

        def keep_if_current() -> None:
            if self.earlier_states is states and self.statistics.task_steps == steps:
                self.note_weights(model, keep=True)

        return CopyAlarm(keep_if_current) if is_routine else None

    def forget_earlier_weights(self) -> None:
        """Free the states that were kept for them."""
        self.earlier_states, self._penalty_before_end = EarlierStates(), None

    def _go_back(self, checksum: str, steps: int) -> bool:
        state = self.earlier_states.visit(checksum, steps)
        if state is not None:
            self.statistics.load_state_dict(state[0])
            self.task_penalty = self.task_penalty.from_state(state[1])
            self._unbind()
        return state is not None

    # ------------------------------------------------------------------ a step

    def step_gradient(self, model: nn.Module, optimizer: Optimizer) -> StepGradient:
        """What collects the gradient of the step that is under way, or begins."""
        if self.phase is not Phase.BETWEEN_STEPS:
            self._recover()
        if self.earlier_states.were_loaded:
            self.note_weights(model)
        binding = self._binding
        if binding is None or self._expects_change or not binding.is_current(optimizer):
            binding = self._rebind(model, optimizer)
        if self._optimizers is not None and self._optimizers.others:
            self._optimizers.own = optimizer
            self._optimizers.check(model)
        if self.gradient is None:
            self.gradient = StepGradient(
                self.statistics, binding, self.terms(), self._moved_parameters
            )
        return self.gradient

    def before_step(self, optimizer: Optimizer) -> None:
        """Count the step, unless it has no gradient."""
        gradient, statistics, binding = self.gradient, self.statistics, self._binding
        if gradient is None or gradient.loss_scale is None or binding is None:
            return
        self.phase = Phase.UPDATING_WINDOW
        if binding.maximised:
            statistics.scale("gradient", binding.maximised, -1)
        statistics.accept_gradient(gradient.loss_scale)
        statistics.before_move()
        self.phase = Phase.OPTIMIZER_MOVING
        may_be_stiff = self.protections or self.method.is_kronecker
        if may_be_stiff and isinstance(optimizer, stability.PLAIN_DESCENT):
            with torch.no_grad():
                if self._step_limit is None or self._step_limit.terms != gradient.terms:
                    self._step_limit = stability.StepLimit(gradient.terms, binding)
                self._step_limit.apply(optimizer, gradient.times_penalised)

    def after_step(self) -> None:
        """Read Δθ. At the end of a window, update F and the score."""
        if self.phase is not Phase.OPTIMIZER_MOVING:
            return
        self.phase, self.gradient = Phase.UPDATING_WINDOW, None
        self.statistics.after_move()
        self.phase = Phase.BETWEEN_STEPS
        if self.method.ends_window(self.statistics.window_steps):
            self.close_window()

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> dict[str, Any]:
        """What has been learnt, as tensors and numbers, without the arguments."""
        if self.phase is not Phase.BETWEEN_STEPS:
            self._recover()
        return {
            **format_header(self.method.kind),
            **self.statistics.state_dict(),
            "penalties": [penalty.state_dict() for penalty in self.penalties],
            "held_layers": sorted(self.held_layers),
            "task_key": self.task_key,
            "chunks_seen": self.chunks_seen,
            "shapes": dict(self._shapes),
            "moved_parameters": dict(self._moved_parameters),
            "latest_penalty": float(self.latest_penalty),
            "lambdas": list(self.lambdas),
        }

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        model: nn.Module | None = None,
        may_grow: Container[int] = (),
    ) -> None:
        """Restore what :meth:`state_dict` returned. It is checked against ``model``."""
        state = upgraded(state, self.method.kind)
        own_kind, kind = self.task_penalty.kind, state["penalties"][0]["kind"]
        if kind != own_kind:
            raise ValueError(
                f"this state has a {kind} penalty, and the regulariser a {own_kind} "
                f"one: create it with the fisher= that the state was saved with"
            )
        penalties = [*map(self.task_penalty.from_state, state["penalties"])]
        if model is not None:
            anchor = penalties[0].anchor
            model_checks.check_shapes(model, state["shapes"], anchor, may_grow)
        self.phase = Phase.BETWEEN_STEPS
        self.forget_earlier_weights()
        self.statistics.load_state_dict(state)
        self.task_penalty, *self.protections = penalties
        self.held_layers = set(state["held_layers"])
        self.task_key, self.chunks_seen = state["task_key"], state["chunks_seen"]
        self._shapes, self.is_verified = dict(state["shapes"]), model is not None
        self._moved_parameters = dict(state["moved_parameters"])
        self.latest_penalty, self.lambdas = state["latest_penalty"], [*state["lambdas"]]
        self._is_task_checked, self._ended_at = False, None
        self._unbind()


def _normalisations(model: nn.Module) -> dict[str, Any]:
    layers = named_modules(model).items()
    return {name: layer for name, layer in layers if has_running_statistics(layer)}
