"""One training step: read g off the backward pass, then add the penalty's gradient."""

from __future__ import annotations

from typing import Callable, Mapping

import torch
from torch import Tensor, nn

from .importance import Importance, Scalar


def _when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _plain(grad: Tensor) -> Tensor:
    """A dense, real tensor. It shares the gradient's memory if that is dense."""
    if grad.is_sparse:
        grad = grad.to_dense()
    return torch.view_as_real(grad) if grad.is_complex() else grad


class Step:
    """Watches the backward pass of one loss.

    The work is done at the very end of the pass. DDP has then reduced the gradients,
    and nothing has yet unscaled or clipped them, not even a custom ``backward``. The
    gradient that arrives at the loss is the loss scale.

    :param params: those that ``importance`` is bound to.
    :param strength: λ, or 0 while there is nothing to protect.
    :param pulled: the parameters that may be away from θ*, each with the
        ``sparse_dim`` of its gradient (0 if dense). They get the penalty's gradient
        even when the loss leaves them out. The step adds those that have a gradient.
    """

    def __init__(
        self,
        importance: Importance,
        params: Mapping[str, nn.Parameter],
        strength: float,
        pulled: dict[str, int],
        loss: Tensor,
    ) -> None:
        self._importance = importance
        self._params = params
        self._strength = strength
        self._pulled = pulled
        self._adding = False  # whether g already holds something
        self.scale: Scalar | None = None
        self.penalty: Scalar | None = None
        self._hook = loss.register_hook(self._begin) if loss.requires_grad else None

    def _grads(self) -> list[Tensor | None]:
        """The gradients as they are now, or an empty list if there is none."""
        grads = [p.grad for p in self._params.values()]
        if all([g is None for g in grads]):
            return []
        return [g if g is None else _plain(g.data) for g in grads]

    def _begin(self, loss_gradient: Tensor) -> None:
        scale: Scalar
        if loss_gradient.is_cpu and loss_gradient.numel() == 1:
            scale = loss_gradient.item()
        else:
            scale = loss_gradient.detach().sum()
        earlier = self._grads()  # as under gradient accumulation: not part of g
        if earlier:
            if not self._adding:
                self._importance.set_gradient([])
            self._importance.add_gradient(earlier, -1)
            self._adding = True
        # DDP queues its own callback during the pass: queueing twice puts ours after.
        later = _when_backward_ends
        later(lambda: later(lambda: self._read(scale, later)))

    def _read(self, scale: Scalar, run: Callable[[Callable[[], None]], None]) -> None:
        grads = self._grads()
        if not grads:
            return
        if self._adding:
            self._importance.add_gradient(grads, 1)
        else:
            self._importance.set_gradient(grads)
        self._adding = True
        self.scale = scale if self.scale is None else self.scale + scale
        if self._strength:  # in a later turn, so that other instances read g first
            run(lambda: self._penalise(grads, scale))

    def _penalise(self, grads: list[Tensor | None], scale: Scalar) -> None:
        sparse = []
        for i, (name, p) in enumerate(self._params.items()):
            if not p.requires_grad or (p.grad is None and name not in self._pulled):
                grads[i] = None
                continue
            if p.grad is None:
                zeros, dim = torch.zeros_like(p), self._pulled[name]
                p.grad = zeros.to_sparse(dim) if dim else zeros
            self._pulled[name] = p.grad.sparse_dim() if p.grad.is_sparse else 0
            if grads[i] is None or self._pulled[name]:
                grads[i] = _plain(p.grad)
            if self._pulled[name]:
                sparse.append((p, grads[i], self._pulled[name]))
        with torch.no_grad():
            total = self._importance.penalty(grads, self._strength * scale)
        self.penalty = self._strength * total
        for p, dense, dim in sparse:
            assert dense is not None
            p.grad = dense.to_sparse(dim)

    def end_backward(self) -> None:
        """Stop watching. Gradients that were set by hand are taken as unscaled."""
        if self._hook is not None:
            self._hook.remove()
        if self.scale is None:
            self._read(1.0, lambda now: now())
