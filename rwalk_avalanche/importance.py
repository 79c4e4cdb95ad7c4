"""The equations of the regularisers: Fisher, path score and penalty. Torch only.

Nothing that runs in a training step reads a value back from an accelerator.

=========  ===========================================================================
Field      Symbol
=========  ===========================================================================
gradient   g, of this step's loss without the penalty
squares    Σ g², over the window
descent    Σ −g·Δθ, over the window
movement   Σ Δθ, over the window
fisher     F
score      S, with the current task's s already averaged in
anchor     θ*
root       √Ω, so that one product gives both the penalty and its gradient
=========  ===========================================================================
"""

from __future__ import annotations

import math
from typing import Any, Mapping, Optional, Sequence, Union

import torch
from torch import Tensor

from .buffers import Buffers

Gradients = Sequence[Optional[Tensor]]
Scalar = Union[float, Tensor]  # a float on the CPU, where that is quicker

FISHER = ("squares", "fisher")
PATH = ("descent", "movement", "score")
_WINDOW = ("squares", "descent", "movement")

# Elements of θ − θ* that exist at one time: few enough on a CPU to stay in cache,
# and enough elsewhere to need few kernel launches.
_CPU_BLOCK, _DEVICE_BLOCK = 2**19, 2**24


class Importance:
    """The state of one regulariser, and its updates.

    :param fields: what to track besides the penalty: ``FISHER``, ``PATH`` or both.
    """

    def __init__(self, fields: Sequence[str]) -> None:
        self._stored = ("anchor", "root", *fields)
        self.buffers = Buffers(("gradient", *self._stored))
        self.tasks = 0  # consolidated so far
        self.task_steps = 0
        self.window_steps = 0
        self._finite_steps: Scalar = 0  # of the window
        self.bind({})

    def bind(self, params: Mapping[str, Tensor]) -> None:
        """Work on these parameters from now on. An empty mapping lets go of them.

        Lists of gradients follow their order, with None for a missing one.
        """
        self.buffers.fit(params)
        self._theta = list(params.values())
        self._views = {
            field: [views[name] for name in params]
            for field, views in self.buffers.views.items()
        }
        limit = _CPU_BLOCK if self.buffers["root"].is_cpu else _DEVICE_BLOCK
        self._blocks: list[slice] = []
        start = size = 0
        for stop, p in enumerate(self._theta, 1):
            size += p.numel()
            if size >= limit or stop == len(params):
                self._blocks.append(slice(start, stop))
                start, size = stop, 0

    # ------------------------------------------------------------------ a step

    def set_gradient(self, grads: Gradients) -> None:
        """g ← ``grads``, and zero for the parameters that have none."""
        present, views = _present(grads, self._views["gradient"])
        if len(present) < len(self.buffers.slots):
            self.buffers["gradient"].zero_()
        if present:
            torch._foreach_copy_(views, present)

    def add_gradient(self, grads: Gradients, sign: int) -> None:
        """g ← g ± ``grads``, of which at least one is present."""
        present, views = _present(grads, self._views["gradient"])
        torch._foreach_add_(views, present, alpha=sign)

    def accept_gradient(self, scale: Scalar) -> None:
        """Undo the loss scale and count the step. A non-finite g becomes zero."""
        g = self.buffers["gradient"]
        if isinstance(scale, Tensor) or scale != 1:
            g.div_(scale)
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

    # With m = ΣΔθ, a step adds −g·Δθ = g·m(before) − g·m(after) to the descent. So
    # the old θ needs no buffer, and changes of θ between steps count for nothing.

    def before_move(self) -> None:
        """Call just before the optimizer's step."""
        b = self.buffers
        if "movement" in b:
            if self.window_steps > 1:
                b["descent"].addcmul_(b["gradient"], b["movement"])
            torch._foreach_sub_(self._views["movement"], self._theta)

    def after_move(self) -> None:
        """Call just after the optimizer's step."""
        b = self.buffers
        if "movement" in b:
            torch._foreach_add_(self._views["movement"], self._theta)
            b["descent"].addcmul_(b["gradient"], b["movement"], value=-1)

    # ------------------------------------------------------------------ a window

    def update_fisher(self, alpha: float) -> None:
        """F ← α·mean(g²) + (1 − α)·F, the mean being over the finite steps."""
        fisher, steps = self.buffers["fisher"], self._finite_steps
        squares = self.buffers["squares"].nan_to_num_(0, 0, 0)  # g² can overflow
        if isinstance(steps, Tensor):
            rate = alpha * steps.clamp(max=1).to(fisher)
            fisher.lerp_(squares.div_(steps.clamp(min=1).to(fisher)), rate)
        elif steps:
            fisher.mul_(1 - alpha).add_(squares, alpha=alpha / steps)

    def riemannian_score(self, eps: float) -> Tensor:
        """max(0, Σ−g·Δθ / (½·F·(ΣΔθ)² + ε)). Uses up the window."""
        divergence = self.buffers["movement"].square_().mul_(self.buffers["fisher"])
        return self._descent_over(divergence.add_(2 * eps), numerator=2)

    def euclidean_score(self, eps: float) -> Tensor:
        """max(0, Σ−g·Δθ / ((ΣΔθ)² + ε)). Uses up the window."""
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
            top = self.buffers[field].max()
            total.addcdiv_(self.buffers[field], torch.where(top > 0, top, 1))
        return total

    def consolidate(self, omega: Tensor) -> None:
        """Ω ← ``omega``, at the end of a task."""
        torch.sqrt(omega, out=self.buffers["root"])
        self.tasks += 1
        self.task_steps = 0

    def set_anchor(self) -> None:
        """θ* ← θ, wherever θ is finite."""
        for anchor, p in zip(self._views["anchor"], self._theta):
            anchor.copy_(torch.where(p.isfinite(), p, anchor))

    def displaced(self) -> list[bool]:
        """For each parameter, whether the penalty has a gradient on it."""
        return [bool(u.any()) for block in self._blocks for u in self._pulls(block)]

    def diverged(self) -> bool:
        """Whether the protected weights are NaN, or ten times their size from θ*."""
        root = self.buffers["root"]
        held = torch.mul(root, self.buffers["anchor"], out=self.buffers["gradient"])
        size = root.norm() + held.norm()
        return not math.sqrt(self.penalty()) <= 10 * size

    # ------------------------------------------------------------------ the penalty

    def _pulls(self, block: slice) -> Sequence[Tensor]:
        """√Ω·(θ − θ*) for one block of parameters."""
        pulls = torch._foreach_sub(self._theta[block], self._views["anchor"][block])
        torch._foreach_mul_(pulls, self._views["root"][block])
        return pulls

    def penalty(self, grads: Gradients = (), weight: Scalar = 0.0) -> Scalar:
        """Return Σ Ω (θ − θ*)², and add ``weight`` times its gradient to ``grads``."""
        norms: list[Tensor] = []
        for block in self._blocks:
            pulls = list(self._pulls(block))
            norms += torch._foreach_norm(pulls)
            present, roots, pulls = _present(
                grads[block], self._views["root"][block], pulls
            )
            if present and isinstance(weight, Tensor):
                torch._foreach_mul_(pulls, weight)
                torch._foreach_addcmul_(present, roots, pulls, 2)
            elif present:
                torch._foreach_addcmul_(present, roots, pulls, 2 * float(weight))
        if self.buffers["root"].is_cpu:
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
            "tensors": {field: self.buffers.export(field) for field in fields},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state with what :meth:`state_dict` returned."""
        buffers = Buffers(("gradient", *self._stored))
        buffers.fit(state["tensors"]["anchor"])
        for field, values in state["tensors"].items():
            buffers.assign(field, values)
        self.buffers = buffers
        self.bind({})
        self.tasks = state["tasks"]
        self.task_steps = state["task_steps"]
        self.window_steps = state["window_steps"]
        self._finite_steps = state["finite_steps"]


def _present(grads: Gradients, *others: list[Tensor]) -> list[list[Tensor]]:
    """``grads`` and each other list, without the places where a gradient is None."""
    present = [g for g in grads if g is not None]
    if present and len(present) == len(grads):
        return [present, *others]
    kept = ([t for t, g in zip(other, grads) if g is not None] for other in others)
    return [present, *kept]
