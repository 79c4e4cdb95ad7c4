"""What lasts for one task: hooks on the model, and the gradient of the step under way.

A driver calls these in order. ``loop`` has one driver, and ``plugins`` the other::

    begin_task
        step_gradient, which the driver fills;  before_step;  after_step;  ...
    end_task
    release
"""

from __future__ import annotations

import warnings
from collections.abc import Container
from contextlib import ExitStack

import torch
from torch import nn
from torch.optim import Optimizer

from .._base.checksums import weights_checksum
from .._base.held_statistics import hold_running_statistics
from .._base.parameters import named_modules
from .._stored.states import State
from . import model_checks
from .curvatures import DrawSamples
from .gradient import Binding, StepGradient
from .model_checks import OptimizerWatch
from .penalties.diagonal import Penalty
from .regulariser import Regulariser
from .rollback import Rollback
from .running_statistics import Phase
from .step_limit import PLAIN_DESCENT, StepLimit


class TaskSession:
    """Runs each of a regulariser's equations at its time. A new task gets a new one.

    :param may_grow: the ``id`` of each parameter of a head that grows by itself.
    :ivar gradient: of the step under way.
    :ivar expects_new_parameters: makes the next step look at the whole model.
    """

    def __init__(self, regulariser: Regulariser, may_grow: Container[int] = ()) -> None:
        self.regulariser, self._may_grow = regulariser, may_grow
        self.rollback = Rollback(regulariser)
        self.gradient: StepGradient | None = None
        self.expects_new_parameters = False
        self._binding: Binding | None = None
        self._step_limit: StepLimit | None = None
        self._hooks = ExitStack()
        self._hooked_layers: set[str] = set()
        self._optimizers: OptimizerWatch | None = None  # while the hooks are on
        # Once the task has ended: the weights' checksum, its steps, the old penalty.
        self._ending: tuple[str, int, Penalty] | None = None

    # ------------------------------------------------------------------ the model

    def attach(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Put the hooks on the model, unless they are there."""
        if self._optimizers is None:
            self._optimizers = OptimizerWatch()
            self._hooks.callback(self._optimizers.close)
            self._hooks.enter_context(self.rollback.watch(model))
        self._optimizers.regularised = optimizer
        self.hold_layers(model)

    def hold_layers(self, model: nn.Module) -> None:
        """Keep the running statistics of the held layers, while the hooks are on."""
        new = self.regulariser.held_layers - self._hooked_layers
        if new and self._optimizers is not None:
            layers = named_modules(model)
            found = [layers[name] for name in new if name in layers]
            self._hooks.enter_context(hold_running_statistics(found))
            self._hooked_layers |= new

    def unbind(self) -> None:
        """Make the next step start afresh from the regulariser's state."""
        self._binding = self.gradient = self._step_limit = None
        self.regulariser.unbind()

    def release(self) -> None:
        """Take the hooks off, and let go of the model."""
        self.regulariser.statistics.recover()
        self._hooks.close()
        self._optimizers, self._hooked_layers = None, set()
        self.unbind()

    @torch.no_grad()
    def _rebind(self, model: nn.Module, optimizer: Optimizer) -> Binding:
        """Follow parameters that have appeared, grown or moved."""
        self.attach(model, optimizer)
        if not self.regulariser.has_checked_weights:
            self.regulariser.check_weights(model, self._may_grow)
        binding = Binding(self.regulariser.bind(model), optimizer)
        if self._binding is None or not binding.has_same_parameters(self._binding):
            self.gradient = None  # it was being collected for other parameters
        self._binding, self._step_limit = binding, None
        self.expects_new_parameters = False
        return binding

    # ------------------------------------------------------------------ a task

    @torch.no_grad()
    def begin_task(
        self, model: nn.Module, optimizer: Optimizer, task_key: list[int]
    ) -> None:
        """Go on with the open task if it has this key, or else end that one first."""
        regulariser = self.regulariser
        model_checks.refuse_sharded(model)
        if task_key != regulariser.task_key:
            self.end_task(model)
            self.forget_earlier_weights()
        regulariser.bind(model)
        regulariser.task_key, regulariser.has_checked_weights = task_key, False
        self.attach(model, optimizer)

    @torch.no_grad()
    def end_task(self, model: nn.Module, draw: DrawSamples | None = None) -> None:
        """Set Ω and θ*. A task without a step changes nothing.

        :param draw: gives samples of the task. Without it, the online F stands.
        """
        regulariser, statistics = self.regulariser, self.regulariser.statistics
        statistics.recover()
        if self._optimizers is not None:
            self._optimizers.check(model)
        checksum = self.rollback.note_weights(model) if statistics.task_steps else ""
        if not statistics.task_steps:  # it may have gone back to before the first
            return
        regulariser.bind(model)
        self.close_window()
        self._warn_of_divergence()
        earlier = regulariser.task_penalty
        regulariser.consolidate(earlier, model, draw, task=statistics.tasks)
        self._ending = checksum, statistics.task_steps, earlier
        statistics.count_task()
        regulariser.task_key = self._binding = self.gradient = None

    @torch.no_grad()
    def end_task_again(self, model: nn.Module, draw: DrawSamples) -> None:
        """Set Ω and θ* anew if the weights have changed since :meth:`end_task`."""
        if self._ending is None:
            return
        (ended_with, steps, earlier), checksum = self._ending, weights_checksum(model)
        if checksum == ended_with:
            return
        if self.rollback.go_back(checksum, steps):
            self.end_task(model, draw)
        else:
            task = self.regulariser.statistics.tasks - 1
            self.regulariser.consolidate(earlier, model, draw, task)

    def load_state_dict(
        self, state: State, model: nn.Module | None, may_grow: Container[int] = ()
    ) -> None:
        """Replace the regulariser's state, and drop all that came of the old one."""
        self.regulariser.load_state_dict(state, model, may_grow)
        self.forget_earlier_weights()
        self.unbind()

    def forget_earlier_weights(self) -> None:
        """Free the states that were kept for them."""
        self.rollback.clear()
        self._ending = None

    def _warn_of_divergence(self) -> None:
        regulariser = self.regulariser
        if any(penalty.has_diverged() for penalty, _ in regulariser.terms()):
            warnings.warn(
                f"training diverged with {regulariser.method.lambda_name}="
                f"{regulariser.strength:g}: the protected weights are huge or not "
                f"finite. Lower the penalty's weight or the learning rate.",
                RuntimeWarning,
                stacklevel=2,
            )

    # ------------------------------------------------------------------ a step

    def step_gradient(self, model: nn.Module, optimizer: Optimizer) -> StepGradient:
        """Give what collects the gradient of the step that is under way, or begins."""
        regulariser, rollback = self.regulariser, self.rollback
        if regulariser.statistics.recover():
            self.gradient = None
        if rollback.weights_were_loaded:
            rollback.note_weights(model)
        if rollback.has_gone_back:
            rollback.has_gone_back = False
            self.unbind()
        binding = self._binding
        if self.expects_new_parameters or not (binding and binding.is_for(optimizer)):
            binding = self._rebind(model, optimizer)
        if self._optimizers is not None and self._optimizers.others:
            self._optimizers.regularised = optimizer
            self._optimizers.check(model)
        if self.gradient is None:
            self.gradient = StepGradient(
                regulariser.statistics,
                binding,
                regulariser.terms(),
                regulariser.moved_parameters,
            )
        return self.gradient

    def before_step(self, optimizer: Optimizer) -> None:
        """Count the step, unless it has no gradient."""
        gradient, binding, regulariser = self.gradient, self._binding, self.regulariser
        if gradient is None or gradient.loss_scale is None or binding is None:
            return
        if self.rollback.has_gone_back:  # the gradient is of weights that are gone
            return
        regulariser.statistics.begin_step(gradient.loss_scale, binding.maximised)
        if not isinstance(optimizer, PLAIN_DESCENT):
            return
        if regulariser.protections or regulariser.method.curvature.is_stiff:
            with torch.no_grad():
                if self._step_limit is None or self._step_limit.terms != gradient.terms:
                    self._step_limit = StepLimit(gradient.terms, binding)
                self._step_limit.apply(optimizer, gradient.times_penalised)

    def after_step(self) -> None:
        """Read Δθ. At the end of a window, update F and the score."""
        statistics = self.regulariser.statistics
        if statistics.phase is Phase.OPTIMIZER_MOVING:
            self.gradient = None
            statistics.end_step()
            if self.regulariser.method.ends_window(statistics.window_steps):
                self.close_window()

    @torch.no_grad()
    def close_window(self) -> None:
        """Use the steps of the window, however few."""
        statistics = self.regulariser.statistics
        if statistics.window_steps:
            statistics.phase = Phase.UPDATING_WINDOW
            self.regulariser.method.use_window(statistics)
            statistics.clear_window()
