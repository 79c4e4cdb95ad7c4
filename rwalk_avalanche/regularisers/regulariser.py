"""What outlasts a task: the running statistics, and the penalties made from them."""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn

from .._base.checks import check_number
from .._base.held_statistics import layers_with_statistics
from .._base.parameters import as_real, solved_names, tracked
from .._base.samples import Samples
from .._stored.states import State, format_header, upgraded
from . import model_checks, new_heads
from .curvatures import DrawSamples
from .gradient import Terms
from .methods import RegularisationMethod
from .penalties.diagonal import Penalty
from .penalties.flat_buffers import Scalar
from .running_statistics import RunningStatistics


class Regulariser:
    """The state of one method. A ``TaskSession`` drives it through a task.

    :ivar task_penalty: the penalty of the tasks so far, which λ multiplies.
    :ivar protections: a penalty for each call of :meth:`protect`.
    :ivar held_layers: the names of the layers that keep their running statistics.
    :ivar lambdas: the λ that was chosen for each task, if it is ``"auto"``.
    :ivar task_key: tells the open task from others. It is None between tasks.
    :ivar chunks_seen: of the open task, if it comes from an online stream.
    :ivar moved_parameters: as :class:`StepGradient` describes them.
    :ivar is_verified: whether the state is known to have the model's shapes.
    :ivar has_checked_weights: whether :meth:`check_weights` has run in this task.
    """

    def __init__(self, method: RegularisationMethod) -> None:
        self.method = method
        self.statistics = RunningStatistics(method.fields)
        self.task_penalty = method.curvature.penalty_class()
        self.protections: list[Penalty] = []
        self.held_layers: set[str] = set()
        self.lambdas: list[float] = []
        self.task_key: list[int] | None = None
        self.chunks_seen = 0
        self.moved_parameters: dict[str, int] = {}
        self.latest_penalty: Scalar = 0.0
        self.is_verified = True
        self.has_checked_weights = False
        self._shapes: dict[str, list[int]] = {}  # of the model as last seen

    @property
    def penalties(self) -> list[Penalty]:
        return [self.task_penalty, *self.protections]

    @property
    def strength(self) -> float:
        """Give λ for the task that is open."""
        if not isinstance(self.method.strength, str):
            return self.method.strength
        return self.lambdas[-1] if self.lambdas else 0.0

    def terms(self) -> Terms:
        """List each penalty that is in the loss, with its weight."""
        terms = [(protection, 1.0) for protection in self.protections]
        if self.statistics.tasks and (strength := self.strength):
            terms.insert(0, (self.task_penalty, strength))
        return terms

    def bind(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Make the statistics and the penalties work on this model's parameters."""
        parameters = tracked(model, self.statistics.buffers.templates)
        values = as_real(parameters)
        self._bind_values(values, model)
        self._shapes = {name: list(value.shape) for name, value in values.items()}
        return parameters

    def unbind(self) -> None:
        """Let go of the model, so that nothing here keeps it alive."""
        self._bind_values({}, None)

    def _bind_values(
        self, values: Mapping[str, Tensor], model: nn.Module | None
    ) -> None:
        self.statistics.bind(values)
        for penalty in self.penalties:
            penalty.bind(values, model)

    # ------------------------------------------------------------------ new penalties

    def protect(self, samples: Samples, strength: float | None) -> None:
        """Add a penalty that keeps the model near what it does on ``samples`` now."""
        model, curvature = samples.model, self.method.curvature
        model_checks.refuse_sharded(model)
        if self.is_verified:
            self._follow_new_heads(model)
        if strength is None:
            strength = curvature.protection_strength
        strength = check_number("strength", strength)
        self.protections.append(curvature.protection(samples, strength))
        if strength:
            self.held_layers |= layers_with_statistics(model).keys()
        if self.is_verified:
            self.bind(model)  # which notes its shapes

    def consolidate(
        self, earlier: Penalty, model: nn.Module, draw: DrawSamples | None, task: int
    ) -> None:
        """Set Ω and θ* for the task with this number, on top of an earlier penalty."""
        self.bind(model)
        method = self.method
        self.task_penalty = method.consolidated(
            earlier, self.statistics, model, draw, task
        )
        if solved := solved_names(model):
            self.task_penalty.rearrange(model, [], solved)
        if method.curvature.needs_fixed_statistics and method.strength:
            self.held_layers |= {
                name
                for name, layer in layers_with_statistics(model).items()
                if layer.running_mean.any()  # one that never ran stays free
            }

    # ------------------------------------------------------------------ checks

    def verify(self, model: nn.Module, may_grow: Container[int] = ()) -> None:
        """Check the shapes of a state that was loaded without its model."""
        if not self.is_verified:
            anchor = self.task_penalty.anchor
            model_checks.check_shapes(model, self._shapes, anchor, may_grow)
            self.is_verified = True

    def check_weights(self, model: nn.Module, may_grow: Container[int]) -> None:
        """Check that the model fits the anchors, and note which weights are off them.

        It runs at a task's first step, after a trainer has loaded its weights.
        """
        self._follow_new_heads(model, may_grow)
        protected = [name for p in self.protections for name in p.held_names(model)]
        if protected:
            model_checks.check_protected(model, protected)
        if not self.statistics.task_steps:
            model_checks.check_anchor(model, self._latest_penalty_made())
            self.bind(model)
            moved = {name for p in self.penalties for name in p.displaced_names()}
            known = self.moved_parameters
            self.moved_parameters = {n: known.get(n, 0) for n in sorted(moved)}
        self.has_checked_weights = True

    def _latest_penalty_made(self) -> Penalty:
        """Give the penalty whose anchor the weights are at, between tasks."""
        return self.task_penalty if self.statistics.tasks else self.penalties[-1]

    @torch.no_grad()
    def _follow_new_heads(
        self, model: nn.Module, may_grow: Container[int] = ()
    ) -> None:
        """Let the state follow rows that have moved, and forget heads that are new."""
        if self.statistics.task_steps:
            return
        anchors = self._latest_penalty_made().anchor
        moves = new_heads.moved_rows(model, anchors, may_grow)
        forgotten = {*new_heads.replaced_weights(model, anchors), *solved_names(model)}
        forgotten |= {move.source for move in moves}
        if forgotten:
            self.bind(model)
            self.statistics.buffers.rearrange(moves, forgotten)
            for penalty in self.penalties:
                penalty.rearrange(model, moves, forgotten)

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> State:
        """Give what has been learnt, as tensors and numbers, without the arguments."""
        self.statistics.recover()
        return {
            **format_header(self.method.kind),
            **self.statistics.state_dict(),
            "penalties": [penalty.state_dict() for penalty in self.penalties],
            "held_layers": sorted(self.held_layers),
            "task_key": self.task_key,
            "chunks_seen": self.chunks_seen,
            "shapes": dict(self._shapes),
            "moved_parameters": dict(self.moved_parameters),
            "latest_penalty": float(self.latest_penalty),
            "lambdas": list(self.lambdas),
        }

    def load_state_dict(
        self, state: State, model: nn.Module | None, may_grow: Container[int] = ()
    ) -> None:
        """Restore what :meth:`state_dict` returned, if it fits the model."""
        state = upgraded(state, self.method.kind)
        expected, found = self.task_penalty.kind, state["penalties"][0]["kind"]
        if found != expected:
            raise ValueError(
                f"this state has a {found} penalty, and the regulariser a {expected} "
                f"one: create it with the fisher= that the state was saved with"
            )
        penalties = [self.task_penalty.from_state(p) for p in state["penalties"]]
        if model is not None:
            anchor = penalties[0].anchor
            model_checks.check_shapes(model, state["shapes"], anchor, may_grow)
        self.statistics.load_state_dict(state)
        self.task_penalty, *self.protections = penalties
        self.held_layers = set(state["held_layers"])
        self.task_key, self.chunks_seen = state["task_key"], state["chunks_seen"]
        self._shapes = dict(state["shapes"])
        self.moved_parameters = dict(state["moved_parameters"])
        self.latest_penalty = state["latest_penalty"]
        self.lambdas = list(state["lambdas"])
        self.is_verified, self.has_checked_weights = model is not None, False
