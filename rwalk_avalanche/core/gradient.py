"""One step's gradient: read g from ``.grad``, then add the penalty's gradient to it."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from .equations import Importance, Scalar


def _when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _dense_and_real(gradient: Tensor) -> Tensor:
    """It shares the gradient's memory if that is dense."""
    if gradient.is_sparse:
        gradient = gradient.to_dense()
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient


class StepGradient:
    """Collects g for one step of the optimizer, over any number of backward passes.

    :param parameters: those that ``importance`` is bound to, with None for any whose
        ``.grad`` is none of this step's business.
    :param terms: each Σ Ω (θ − θ*)² of the penalty, with its weight.
    :param moved_parameters: those that may be away from θ*, each with the
        ``sparse_dim`` of its gradient (0 if dense). They get the penalty's gradient
        even when the loss leaves them out. The step adds those that have a gradient.
    """

    def __init__(
        self,
        importance: Importance,
        parameters: Mapping[str, nn.Parameter | None],
        terms: Sequence[tuple[Importance, float]],
        moved_parameters: dict[str, int],
    ) -> None:
        self._importance = importance
        self._parameters = parameters
        self._terms = terms
        self._moved_parameters = moved_parameters
        self._hook: Any = None
        self._holds_part_of_g = False
        self._loss_was_read = False
        self._unread_scale: Scalar = 1.0
        self.used: set[str] = set()  # the parameters that the loss reached
        self.loss_scale: Scalar | None = None  # summed over the passes
        self.penalty: Scalar | None = None  # λ Σ Ω (θ − θ*)²

    def _gradients(self) -> list[Tensor | None]:
        """Each ``.grad`` as it is now, or an empty list if there is none."""
        found = [p if p is None else p.grad for p in self._parameters.values()]
        if all([g is None for g in found]):
            return []
        return [g if g is None else _dense_and_real(g.data) for g in found]

    def read(self, loss_scale: Scalar = 1.0) -> None:
        """Add what ``.grad`` holds to g. It is a gradient times ``loss_scale``."""
        gradients = self._gradients()
        if not gradients:
            return
        if self._holds_part_of_g:
            self._importance.add_gradient(gradients, 1)
        else:
            self._importance.set_gradient(gradients)
        self._holds_part_of_g = self._loss_was_read = True
        self.used.update(
            [name for name, g in zip(self._parameters, gradients) if g is not None]
        )
        earlier = self.loss_scale
        self.loss_scale = loss_scale if earlier is None else earlier + loss_scale

    def penalise(self, loss_scale: Scalar = 1.0) -> None:
        """Add the gradient of eq. 8's penalty, times ``loss_scale``, to ``.grad``."""
        if not self._terms or self.loss_scale is None:
            return
        moved, sparse = self._moved_parameters, []
        gradients: list[Tensor | None] = []
        for name, parameter in self._parameters.items():
            if parameter is None or not parameter.requires_grad:
                gradients.append(None)
                continue
            gradient = parameter.grad
            if gradient is not None:
                moved[name] = gradient.sparse_dim() if gradient.is_sparse else 0
            elif name in moved:
                gradient = parameter.grad = torch.zeros_like(parameter)
            gradients.append(
                gradient if gradient is None else _dense_and_real(gradient)
            )
            if moved.get(name):
                sparse.append((parameter, gradients[-1], moved[name]))
        with torch.no_grad():
            values = [
                strength * state.penalty(gradients, strength * loss_scale)
                for state, strength in self._terms
            ]
        self.penalty = sum(values[1:], values[0])
        for parameter, dense, sparse_dim in sparse:
            assert dense is not None
            parameter.grad = dense.to_sparse(sparse_dim)

    # ------------------------------------------------------------ watching a loss

    def watch(self, loss: Tensor) -> None:
        """Read and penalise at the very end of each backward pass from ``loss``.

        DDP has then reduced the gradients, and nothing has yet unscaled or clipped
        them. The gradient that arrives at the loss is the loss scale.
        """
        self._loss_was_read, self._unread_scale = False, 1.0
        if loss.requires_grad:
            self._hook = loss.register_hook(self._before_pass)

    def stop_watching(self) -> None:
        """Take gradients that no watched pass has given, such as those set by hand."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
        if not self._loss_was_read:
            self.read(self._unread_scale)
            self.penalise(self._unread_scale)

    def _stamps(self) -> list[Any]:
        """For each ``.grad``, something that changes when a pass writes to it."""
        found = [p if p is None else p.grad for p in self._parameters.values()]
        return [g if g is None else (id(g), g._version) for g in found]

    def _before_pass(self, loss_gradient: Tensor) -> None:
        if torch.compiler.is_compiling():  # compiled autograd has no end to wait for
            self._unread_scale = loss_gradient.sum()
            self._holds_part_of_g, self.loss_scale = False, None
            return
        scale: Scalar
        if loss_gradient.is_cpu and loss_gradient.numel() == 1:
            scale = loss_gradient.item()
        else:
            scale = loss_gradient.detach().sum()
        earlier = self._gradients()
        stamps = self._stamps() if earlier else None
        if earlier:  # accumulated before this pass, and so not part of its gradient
            if not self._holds_part_of_g:
                self._importance.set_gradient([])
            self._importance.add_gradient(earlier, -1)
        else:  # any earlier pass of this step was thrown away by zero_grad()
            self.loss_scale = None
        self._holds_part_of_g = bool(earlier)
        # DDP queues its own callback during the pass: queueing twice puts ours after.
        later = _when_backward_ends
        later(lambda: later(lambda: self._after_pass(scale, stamps)))

    def _after_pass(self, loss_scale: Scalar, stamps_before: list[Any] | None) -> None:
        if stamps_before is None or self._stamps() != stamps_before:
            self.read(loss_scale)
            # In a later turn, so that any other regulariser reads g first.
            _when_backward_ends(lambda: self.penalise(loss_scale))
        elif self._holds_part_of_g:  # the pass was autograd.grad, which wrote nothing
            self._importance.add_gradient(self._gradients(), 1)
