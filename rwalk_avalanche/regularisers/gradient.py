"""One step's gradient: read g from ``.grad``, then add the penalty's gradient to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .._base.parameters import real_view
from .penalties.diagonal import Penalty
from .penalties.flat_buffers import Gradients, Scalar
from .running_statistics import RunningStatistics


def _contents(optimizer: Optimizer) -> list[tuple[object, ...]]:
    """Describe the parameters that can train, far quicker than by walking the model."""
    return [
        (id(p), p.requires_grad, p.dtype, p.device, p.size(), group.get("maximize"))
        for group in optimizer.param_groups
        for p in group["params"]
    ]


class Binding:
    """Which of the tracked parameters the optimizer has, and in which group.

    :ivar optimized: in the order of ``names``, with None for the parameters that it
        lacks. No ``zero_grad()`` clears those, so their ``.grad`` is a sum over steps.
    :ivar maximised: the names of those for which it climbs the gradient.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], optimizer: Optimizer
    ) -> None:
        self._contents = _contents(optimizer)
        maximises = {entry[0]: bool(entry[-1]) for entry in self._contents}
        self.names = list(parameters)
        self.optimized = [
            parameter if id(parameter) in maximises else None
            for parameter in parameters.values()
        ]
        self.maximised = [n for n, p in parameters.items() if maximises.get(id(p))]
        self.has_complex = any(p.is_complex() for p in parameters.values())

    def is_for(self, optimizer: Optimizer) -> bool:
        """Tell whether none of its parameters has appeared, grown or moved."""
        return _contents(optimizer) == self._contents

    def has_same_parameters(self, other: Binding) -> bool:
        """Tell whether a gradient begun under ``other`` can go on under this."""
        return [*map(id, self.optimized)] == [*map(id, other.optimized)]


Terms = Sequence[tuple[Penalty, float]]  # each penalty in the loss, with its weight


def _when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _without_graph() -> AbstractContextManager[None]:
    """Turn autograd off. A backward pass has done so, and asking is quicker."""
    return torch.no_grad() if torch.is_grad_enabled() else nullcontext()


def _dense_and_real(gradient: Tensor) -> Tensor:
    """View a gradient as dense and real, in its own memory if it is dense."""
    if gradient.is_sparse:
        gradient = gradient.to_dense()
    return real_view(gradient)


class StepGradient:
    """Collects g for one step of the optimizer, over any number of backward passes.

    :param moved_parameters: those that may be away from θ*, each with the
        ``sparse_dim`` of its gradient (0 if dense). They get the penalty's gradient
        even when the loss leaves them out. The step adds those that have a gradient.
    """

    _hook: RemovableHandle | None = None
    _holds_part_of_g = False
    _loss_was_read = False
    _unread_scale: Scalar = 1.0
    loss_scale: Scalar | None = None  # summed over the passes
    penalty: Scalar = 0.0  # the weighted sum of the terms
    times_penalised = 0

    def __init__(
        self,
        statistics: RunningStatistics,
        binding: Binding,
        terms: Terms,
        moved_parameters: dict[str, int],
    ) -> None:
        self._statistics = statistics
        self._binding = binding
        self._moved_parameters = moved_parameters
        self.terms = terms

    def _gradients(self) -> list[Tensor | None]:
        """List each ``.grad`` as it is now, or nothing if all are None."""
        binding = self._binding
        found = [p if p is None else p.grad for p in binding.optimized]
        are_sparse = [g.is_sparse for g in found if g is not None]
        if not are_sparse:
            return []
        if binding.has_complex or any(are_sparse):
            return [g if g is None else _dense_and_real(g) for g in found]
        return found

    def read(self, loss_scale: Scalar = 1.0) -> None:
        """Add what ``.grad`` holds to g. It is a gradient times ``loss_scale``."""
        gradients, statistics = self._gradients(), self._statistics
        if not gradients:
            return
        with _without_graph():
            if self._holds_part_of_g:
                statistics.add_gradient(gradients, 1)
            else:
                statistics.set_gradient(gradients)
        self._holds_part_of_g = self._loss_was_read = True
        if len(statistics.candidates) < len(statistics.buffers.templates):
            pairs = zip(self._binding.names, gradients)
            statistics.candidates.update(name for name, g in pairs if g is not None)
        earlier = self.loss_scale
        self.loss_scale = loss_scale if earlier is None else earlier + loss_scale

    def penalise(self, loss_scale: Scalar = 1.0) -> None:
        """Add the gradient of eq. 8's penalty, times ``loss_scale``, to ``.grad``."""
        if not self.terms or self.loss_scale is None:
            return
        binding, moved, sparse = self._binding, self._moved_parameters, []
        gradients: list[Tensor | None] = []
        for name, parameter in zip(binding.names, binding.optimized):
            if parameter is None or not parameter.requires_grad:
                gradients.append(None)
                continue
            gradient = parameter.grad
            if gradient is not None:
                moved[name] = gradient.sparse_dim() if gradient.is_sparse else 0
            elif name in moved:
                gradient = parameter.grad = torch.zeros_like(parameter)
            if gradient is not None and (moved[name] or binding.has_complex):
                gradient = _dense_and_real(gradient)
                if moved[name]:
                    sparse.append((parameter, gradient, moved[name]))
            gradients.append(gradient)
        with _without_graph():
            self._turn_maximised(gradients)
            self.penalty = 0.0
            for penalty, weight in self.terms:
                value = penalty.add_gradient(gradients, weight * loss_scale)
                self.penalty = self.penalty + weight * value
            self._turn_maximised(gradients)
        self.times_penalised += 1
        for parameter, dense, sparse_dim in sparse:
            parameter.grad = dense.to_sparse(sparse_dim)

    def penalised(self, objective: Scalar) -> Scalar:
        """Give the value that goes with the gradient that the optimizer now has."""
        if not self.times_penalised:
            return objective
        return objective + (-self.penalty if self._binding.maximised else self.penalty)

    def _turn_maximised(self, gradients: Gradients) -> None:
        """Negate gradients under ``maximize``, where the penalty is subtracted."""
        if self._binding.maximised:
            by_name = dict(zip(self._binding.names, gradients))
            for name in self._binding.maximised:
                if (gradient := by_name[name]) is not None:
                    gradient.neg_()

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

    def _versions(self) -> list[object]:
        """Give, for each ``.grad``, something that changes when a pass writes to it."""
        found = [p if p is None else p.grad for p in self._binding.optimized]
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
        earlier, versions = self._gradients(), None
        if earlier:  # accumulated before this pass, and so not part of its gradient
            versions = self._versions()
            with _without_graph():
                if not self._holds_part_of_g:
                    self._statistics.set_gradient([])
                self._statistics.add_gradient(earlier, -1)
        else:  # any earlier pass of this step was thrown away by zero_grad()
            self.loss_scale, self.times_penalised = None, 0
        self._holds_part_of_g = bool(earlier)
        after_pass = partial(self._after_pass, scale, versions)
        if torch.distributed.is_initialized():
            # DDP queues a callback during the pass: queueing twice puts ours after it.
            after_pass = partial(_when_backward_ends, after_pass)
        _when_backward_ends(after_pass)

    def _after_pass(self, loss_scale: Scalar, versions: list[object] | None) -> None:
        if versions is None or self._versions() != versions:
            self.read(loss_scale)
            # In a later turn, so that any other regulariser reads g first.
            _when_backward_ends(partial(self.penalise, loss_scale))
        elif self._holds_part_of_g:  # the pass was autograd.grad, which wrote nothing
            with _without_graph():
                self._statistics.add_gradient(self._gradients(), 1)
