"""What is summed while a task trains, and the equations that use those sums.

Equation numbers are those of Chaudhry et al. (2018). A step reads no value back from an
accelerator, except in :meth:`RunningStatistics.note_used`.

========  ==========================================================
Field     Symbol
========  ==========================================================
gradient  g, of this step's loss without the penalty
squares   Σ g², over the window
descent   Σ −g·Δθ, over the window: the fall in the loss of eq. 7
movement  Σ Δθ, over the window
fisher    F
score     S, with the current task's s already averaged in
========  ==========================================================
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from .._stored.states import State
from .penalties.flat_buffers import FlatBuffers, Gradients, Scalar, where_present

FISHER = ("squares", "fisher")
PATH = ("descent", "movement", "score")
_WINDOW = ("squares", "descent", "movement")


class Phase(Enum):
    """What an exception would interrupt."""

    BETWEEN_STEPS = auto()
    OPTIMIZER_MOVING = auto()
    UPDATING_WINDOW = auto()


class RunningStatistics:
    """The sums, and the counts of tasks and steps.

    :param fields: what to track, such as ``FISHER``, ``PATH`` or both.
    """

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields = fields
        self.buffers = FlatBuffers(("gradient", *fields))
        self.phase = Phase.BETWEEN_STEPS
        self.tasks = 0  # that have ended
        self.task_steps = 0
        self.window_steps = 0
        self.used: set[str] = set()  # the parameters that this task's loss has reached
        self.candidates: set[str] = set()  # those that had a .grad, perhaps of zeros
        self.device_of_last_step = torch.device("cpu")
        self._finite_steps: Scalar = 0  # of the window
        self.bind({})

    def bind(self, parameters: Mapping[str, Tensor]) -> None:
        """Work on these parameters from now on. An empty mapping lets go of them.

        Lists of gradients follow their order.
        """
        buffers = self.buffers
        buffers.fit(parameters)
        self._theta = list(parameters.values())
        self._gradients = buffers.views_of("gradient", parameters)
        has_path = "movement" in buffers
        self._movements = buffers.views_of("movement", parameters) if has_path else []
        if isinstance(self._finite_steps, Tensor):
            self._finite_steps = self._finite_steps.to(buffers["gradient"].device)

    def scale(self, field: str, names: Iterable[str], factor: Scalar) -> None:
        """Multiply one field by ``factor``, for the named parameters alone."""
        if views := self.buffers.views_of(field, names):
            torch._foreach_mul_(views, factor)

    # ------------------------------------------------------------------ a step

    def set_gradient(self, gradients: Gradients) -> None:
        """Set g to ``gradients``, and to zero for the parameters that have none."""
        present, views = where_present(gradients, self._gradients)
        if len(present) < len(self.buffers.templates):
            self.buffers["gradient"].zero_()
        if present:
            torch._foreach_copy_(views, present)

    def add_gradient(self, gradients: Gradients, sign: int) -> None:
        """Add ±``gradients`` to g. At least one of them is present."""
        present, views = where_present(gradients, self._gradients)
        torch._foreach_add_(views, present, alpha=sign)

    def _accept_gradient(self, loss_scale: Scalar) -> None:
        """Undo the loss scale and count the step. A non-finite g becomes zero."""
        g = self.buffers["gradient"]
        if isinstance(loss_scale, Tensor) or loss_scale != 1:
            g.div_(loss_scale)
        if not g.is_cpu:
            finite = g.sum().isfinite()
            g.masked_fill_(~finite, 0)
            self._finite_steps = self._finite_steps + finite
        elif math.isfinite(g.sum().item()):
            self._finite_steps += 1
        else:
            g.zero_()
        self.device_of_last_step = g.device
        self.task_steps += 1
        self.window_steps += 1
        if "squares" in self.fields:
            self.buffers["squares"].addcmul_(g, g)

    # Eq. 7 sums −g·Δθ over the steps. With m = ΣΔθ, one step adds g·m(before) −
    # g·m(after). So the old θ needs no buffer, and changes of θ between steps count
    # for nothing.

    def begin_step(self, loss_scale: Scalar, maximised: Sequence[str] = ()) -> None:
        """Take in g, just before the optimizer changes θ.

        :param maximised: the parameters whose ``.grad`` was of an objective to climb.
        """
        self.phase = Phase.UPDATING_WINDOW
        if maximised:
            self.scale("gradient", maximised, -1)
        self._accept_gradient(loss_scale)
        if self._movements:
            buffers = self.buffers
            if self.window_steps > 1:
                buffers["descent"].addcmul_(buffers["gradient"], buffers["movement"])
            torch._foreach_sub_(self._movements, [p.data for p in self._theta])
        self.phase = Phase.OPTIMIZER_MOVING

    def end_step(self) -> None:
        """Take in Δθ, just after the optimizer has changed θ."""
        self.phase = Phase.UPDATING_WINDOW
        if self._movements:
            buffers = self.buffers
            torch._foreach_add_(self._movements, [p.data for p in self._theta])
            buffers["descent"].addcmul_(
                buffers["gradient"], buffers["movement"], value=-1
            )
        self.phase = Phase.BETWEEN_STEPS

    def recover(self) -> bool:
        """Put the sums in order if an exception has cut a step short, and say if so."""
        if self.phase is Phase.BETWEEN_STEPS:
            return False
        if self.phase is Phase.OPTIMIZER_MOVING:
            self.end_step()
        else:
            self.clear_window()
        return True

    # ------------------------------------------------------------------ a window

    def note_used(self) -> set[str]:
        """Name the parameters whose g this window is the task's first to make nonzero.

        It waits for an accelerator only while a candidate is still unused.
        """
        names = list(self.candidates - self.used)
        squares = self.buffers.views_of("squares", names)
        if not names:
            return set()
        reached = torch.stack([values.any() for values in squares]).tolist()
        first_used = {name for name, is_reached in zip(names, reached) if is_reached}
        self.used |= first_used
        return first_used

    def update_fisher(self, alpha: float) -> None:
        """Apply eq. 6, F ← α·mean(g²) + (1 − α)·F, with the mean over finite steps.

        A parameter that the task has not used keeps its F.
        """
        fisher, steps = self.buffers["fisher"], self._finite_steps
        squares = self.buffers["squares"].nan_to_num_(0, 0, 0)  # g² can overflow
        if isinstance(steps, Tensor):
            rate = alpha * steps.clamp(max=1).to(fisher)
            self.scale("fisher", self.used, 1 - rate)
            fisher.addcmul_(squares, rate / steps.clamp(min=1))
        elif steps:
            self.scale("fisher", self.used, 1 - alpha)
            fisher.add_(squares, alpha=alpha / steps)

    def window_fisher(self) -> Tensor:
        """Apply eq. 6 with α = 1, which needs no buffer. It uses up Σ g²."""
        steps = self._finite_steps
        steps = steps.clamp(min=1) if isinstance(steps, Tensor) else max(1, steps)
        return self.buffers["squares"].nan_to_num_(0, 0, 0).div_(steps)

    def add_riemannian_score(self, fisher: Tensor, eps: float, share: float) -> None:
        """Add share·max(0, Σ−g·Δθ / (½·F·(ΣΔθ)² + ε)) to S, using up the window.

        That is eq. 7's fall in the loss, over the KL divergence of the movement.
        """
        divergence = self.buffers["movement"].square_().mul_(fisher)
        self._add_descent_over(divergence.add_(2 * eps), 2 * share)

    def add_euclidean_score(self, eps: float) -> None:
        """Add max(0, Σ−g·Δθ / ((ΣΔθ)² + ε)) to S, using up the window."""
        self._add_descent_over(self.buffers["movement"].square_().add_(eps), 1)

    def _add_descent_over(self, distance: Tensor, factor: float) -> None:
        ratio = self.buffers["descent"].div_(distance)
        ratio.nan_to_num_(0, 0, 0).clamp_(min=0)  # NaN if θ was not finite
        self.buffers["score"].add_(ratio, alpha=factor)

    def clear_window(self) -> None:
        """Start a new window."""
        for field in _WINDOW:
            if field in self.fields:
                self.buffers[field].zero_()
        self.window_steps = self._finite_steps = 0
        self.phase = Phase.BETWEEN_STEPS

    # ------------------------------------------------------------------ a task

    def normalised_sum(self, *fields: str) -> Mapping[str, Tensor]:
        """Sum x / max x over ``fields``, with 0 / 0 as 0, valid until the next step."""
        total = self.buffers["gradient"].zero_()  # no step is under way
        for field in fields:
            largest = self.buffers[field].max()
            total.addcdiv_(self.buffers[field], torch.where(largest > 0, largest, 1))
        return self.buffers.views["gradient"]

    def count_task(self) -> None:
        """Start counting the next task's steps."""
        self.tasks, self.task_steps = self.tasks + 1, 0
        self.used, self.candidates = set(), set()

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> State:
        """Copy everything that outlives a step."""
        fields = [f for f in self.fields if self.window_steps or f not in _WINDOW]
        return {
            "tasks": self.tasks,
            "task_steps": self.task_steps,
            "window_steps": self.window_steps,
            "finite_steps": int(self._finite_steps),
            "used": sorted(self.used),
            "tensors": {field: self.buffers.export(field) for field in fields},
        }

    def load_state_dict(self, state: State) -> None:
        """Replace everything with what :meth:`state_dict` returned."""
        tensors = state["tensors"]
        self.buffers = FlatBuffers(("gradient", *self.fields))
        for field, values in tensors.items():
            self.buffers.fit(values)
            self.buffers.assign(field, values)
        self.phase = Phase.BETWEEN_STEPS
        self.tasks = state["tasks"]
        self.task_steps = state["task_steps"]
        self.window_steps = state["window_steps"]
        self._finite_steps = state["finite_steps"]
        self.used = set(state["used"])
        self.candidates = set(self.buffers.templates if self.window_steps else ())
        self.bind({})
