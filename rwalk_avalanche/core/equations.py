"""The state of a regulariser, and the equations that update it.

Equation numbers are those of Chaudhry et al. (2018). Nothing that runs in a training
step reads a value back from an accelerator.

===============  =====================================================================
Field            Symbol
===============  =====================================================================
gradient         g, of this step's loss without the penalty
squares          Σ g², over the window
descent          Σ −g·Δθ, over the window: the fall in the loss of eq. 7
movement         Σ Δθ, over the window
fisher           F
score            S, with the current task's s already averaged in
anchor           θ*, the weights at the end of the last task
sqrt_importance  √Ω, so that one product gives both the penalty and its gradient
===============  =====================================================================
"""

from __future__ import annotations

import math
from typing import Any, Iterable, Mapping, Optional, Sequence, Union

import torch
from torch import Tensor

from .flat_buffers import FlatBuffers

Gradients = Sequence[Optional[Tensor]]
Scalar = Union[float, Tensor]  # a float on the CPU, where that is quicker

FISHER = ("squares", "fisher")
PATH = ("descent", "movement", "score")
_WINDOW = ("squares", "descent", "movement")
_STORED_AS = {"sqrt_importance": "root"}  # in a state_dict

# Elements of θ − θ* that exist at one time: few enough on a CPU to stay in cache,
# and enough elsewhere to need few kernel launches.
_CPU_BLOCK, _DEVICE_BLOCK = 2**19, 2**24


class Importance:
    """The state of one regulariser, and its updates.

    :param fields: what to track besides the penalty: ``FISHER``, ``PATH`` or both.
    """

    def __init__(self, fields: Sequence[str]) -> None:
        self._stored = ("anchor", "sqrt_importance", *fields)
        self.buffers = FlatBuffers(("gradient", *self._stored))
        self.tasks = 0  # consolidated so far
        self.task_steps = 0
        self.window_steps = 0
        self.used: set[str] = set()  # the parameters that had a gradient in this task
        self._finite_steps: Scalar = 0  # of the window
        self.bind({})

    def bind(self, parameters: Mapping[str, Tensor]) -> None:
        """Work on these parameters from now on. An empty mapping lets go of them.

        Lists of gradients follow their order, with None for a missing one.
        """
        self.buffers.fit(parameters)
        self._theta = list(parameters.values())
        self._views = {
            field: [views[name] for name in parameters]
            for field, views in self.buffers.views.items()
        }
        limit = _CPU_BLOCK if self.buffers["anchor"].is_cpu else _DEVICE_BLOCK
        self._blocks: list[slice] = []
        start = size = 0
        for stop, parameter in enumerate(self._theta, 1):
            size += parameter.numel()
            if size >= limit or stop == len(parameters):
                self._blocks.append(slice(start, stop))
                start, size = stop, 0

    def scale(self, field: str, names: Iterable[str], factor: Scalar) -> None:
        """Multiply one field by ``factor``, for the named parameters alone."""
        views = [self.buffers.views[field][name] for name in names]
        if views:
            torch._foreach_mul_(views, factor)

    # ------------------------------------------------------------------ a step

    def set_gradient(self, gradients: Gradients) -> None:
        """g ← ``gradients``, and zero for the parameters that have none."""
        present, views = _where_present(gradients, self._views["gradient"])
        if len(present) < len(self.buffers.templates):
            self.buffers["gradient"].zero_()
        if present:
            torch._foreach_copy_(views, present)

    def add_gradient(self, gradients: Gradients, sign: int) -> None:
        """g ← g ± ``gradients``, of which at least one is present."""
        present, views = _where_present(gradients, self._views["gradient"])
        torch._foreach_add_(views, present, alpha=sign)

    def accept_gradient(self, loss_scale: Scalar) -> None:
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
        self.task_steps += 1
        self.window_steps += 1
        if "squares" in self.buffers:
            self.buffers["squares"].addcmul_(g, g)

    # Eq. 7 sums −g·Δθ over the steps. With m = ΣΔθ, one step adds g·m(before) −
    # g·m(after). So the old θ needs no buffer, and changes of θ between steps count
    # for nothing.

    def before_move(self) -> None:
        """Call just before the optimizer changes θ."""
        buffers = self.buffers
        if "movement" in buffers:
            if self.window_steps > 1:
                buffers["descent"].addcmul_(buffers["gradient"], buffers["movement"])
            torch._foreach_sub_(self._views["movement"], self._theta)

    def after_move(self) -> None:
        """Call just after the optimizer has changed θ."""
        buffers = self.buffers
        if "movement" in buffers:
            movement = buffers["movement"]
            torch._foreach_add_(self._views["movement"], self._theta)
            buffers["descent"].addcmul_(buffers["gradient"], movement, value=-1)

    # ------------------------------------------------------------------ a window

    def update_fisher(self, alpha: float) -> None:
        """Eq. 6: F ← α·mean(g²) + (1 − α)·F, the mean being over the finite steps.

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

    def riemannian_score(self, eps: float) -> Tensor:
        """max(0, Σ−g·Δθ / (½·F·(ΣΔθ)² + ε)): eq. 7's fall in the loss, over the KL
        divergence that the movement caused. It uses up the window.
        """
        divergence = self.buffers["movement"].square_().mul_(self.buffers["fisher"])
        return self._descent_over(divergence.add_(2 * eps), numerator=2)

    def euclidean_score(self, eps: float) -> Tensor:
        """max(0, Σ−g·Δθ / ((ΣΔθ)² + ε)). It uses up the window."""
        return self._descent_over(self.buffers["movement"].square_().add_(eps))

    def _descent_over(self, distance: Tensor, numerator: float = 1) -> Tensor:
        ratio = self.buffers["descent"].div_(distance).mul_(numerator)
        return ratio.nan_to_num_(0, 0, 0).clamp_(min=0)  # NaN if θ was not finite

    def clear_window(self) -> None:
        """Start a new window."""
        for field in _WINDOW:
            if field in self.buffers:
                self.buffers[field].zero_()
        self.window_steps = 0
        self._finite_steps = 0

    # ------------------------------------------------------------------ a task

    def normalised_sum(self, *fields: str) -> Tensor:
        """Σ x / max x over ``fields``, valid until the next step. 0 / 0 counts as 0."""
        total = self.buffers["gradient"].zero_()  # free between steps
        for field in fields:
            largest = self.buffers[field].max()
            total.addcdiv_(self.buffers[field], torch.where(largest > 0, largest, 1))
        return total

    def consolidate(self, omega: Tensor) -> None:
        """Ω ← ``omega``, and θ* ← θ wherever θ is finite."""
        torch.sqrt(omega, out=self.buffers["sqrt_importance"])
        for anchor, theta in zip(self._views["anchor"], self._theta):
            anchor.copy_(torch.where(theta.isfinite(), theta, anchor))

    def count_task(self) -> None:
        """Start counting the next task's steps."""
        self.tasks, self.task_steps, self.used = self.tasks + 1, 0, set()

    def displaced(self) -> list[bool]:
        """For each parameter, whether the penalty has a gradient on it."""
        blocks = map(self._weighted_distances, self._blocks)
        return [bool(distance.any()) for block in blocks for distance in block]

    def diverged(self) -> bool:
        """Whether the protected weights are NaN, or ten times their size from θ*."""
        weight, anchor = self.buffers["sqrt_importance"], self.buffers["anchor"]
        weighted_anchor = torch.mul(weight, anchor, out=self.buffers["gradient"])
        size = weight.norm() + weighted_anchor.norm()
        return not math.sqrt(self.penalty()) <= 10 * size

    # ------------------------------------------------------------------ the penalty

    def _weighted_distances(self, block: slice) -> list[Tensor]:
        """√Ω·(θ − θ*) for one block of parameters."""
        distances = torch._foreach_sub(self._theta[block], self._views["anchor"][block])
        torch._foreach_mul_(distances, self._views["sqrt_importance"][block])
        return list(distances)

    def penalty(self, gradients: Gradients = (), weight: Scalar = 0.0) -> Scalar:
        """Eq. 8's Σ Ω (θ − θ*)². ``weight`` times its gradient joins ``gradients``."""
        norms: list[Tensor] = []
        for block in self._blocks:
            distances = self._weighted_distances(block)
            norms += torch._foreach_norm(distances)
            present, roots, distances = _where_present(
                gradients[block], self._views["sqrt_importance"][block], distances
            )
            if present and isinstance(weight, Tensor):
                torch._foreach_mul_(distances, weight)
                torch._foreach_addcmul_(present, roots, distances, 2)
            elif present:
                torch._foreach_addcmul_(present, roots, distances, 2 * float(weight))
        if self.buffers["anchor"].is_cpu:
            return sum([norm * norm for norm in map(Tensor.item, norms)], 0.0)
        return torch.stack(norms).square().sum()

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> dict[str, Any]:
        """Copies of everything that outlives a step."""
        fields = [f for f in self._stored if self.window_steps or f not in _WINDOW]
        return {
            "tasks": self.tasks,
            "task_steps": self.task_steps,
            "window_steps": self.window_steps,
            "finite_steps": int(self._finite_steps),
            "used": sorted(self.used),
            "tensors": {_STORED_AS.get(f, f): self.buffers.export(f) for f in fields},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state with what :meth:`state_dict` returned."""
        tensors = state["tensors"]
        buffers = FlatBuffers(("gradient", *self._stored))
        buffers.fit(tensors["anchor"])
        for field in self._stored:
            buffers.assign(field, tensors.get(_STORED_AS.get(field, field), {}))
        self.buffers = buffers
        self.bind({})
        self.tasks = state["tasks"]
        self.task_steps = state["task_steps"]
        self.window_steps = state["window_steps"]
        self._finite_steps = state["finite_steps"]
        # Release 0.1.0 counted every parameter as used from a task's first step.
        self.used = set(state.get("used", tensors["anchor"] if self.task_steps else ()))


def _where_present(gradients: Gradients, *others: list[Tensor]) -> list[list[Tensor]]:
    """``gradients`` and each other list, without the places that have no gradient."""
    present = [g for g in gradients if g is not None]
    if present and len(present) == len(gradients):
        return [present, *others]
    kept = ([t for t, g in zip(other, gradients) if g is not None] for other in others)
    return [present, *kept]
