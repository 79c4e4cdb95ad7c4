"""The regularisers for any training loop, driven by hooks on its optimizer."""

from __future__ import annotations

import traceback
import warnings
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from .methods import EWCPlusPlusMethod, PathIntegralMethod, RWalkMethod
from .plain_data import LossFunction, fisher_of_data
from .protection import DEFAULT_STRENGTH
from .regulariser import Regulariser


class _AnyLoop(Regulariser):
    """Reads g, and adds the penalty's gradient, at the start of ``optimizer.step``."""

    model: nn.Module
    _in_task = False
    _inner_steps = 0  # calls of step() from inside step(), as a subclass makes

    def _use_model(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be a torch.nn.Module, got {model!r}")
        self.model = model

    @contextmanager
    def task(
        self,
        optimizer: Optimizer,
        data: Any = None,
        loss_function: LossFunction | None = None,
    ) -> Iterator[None]:
        """Regularise each ``optimizer.step()`` in the block, and end the task with it.

        g is ``.grad`` as the step finds it: accumulated, reduced, unscaled and, if the
        loop clips, clipped. The penalty's gradient is added after that. An exception
        leaves the task open, and the next block goes on with it.

        :param data: the task's dataset or ``DataLoader``, for a per-sample Fisher.
        :param loss_function: of the output and the target, for that Fisher. The
            default is cross-entropy.
        """
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        self._check_task(optimizer, data)
        self._begin_task(self.model, task_key=[])
        hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        self._in_task = True
        try:
            yield
            self._recover()
            if not self._state.task_steps:
                warnings.warn(
                    f"{type(self).__name__} saw no step in this task, so it changes "
                    f"nothing. Is the loop using the optimizer given to task()?",
                    stacklevel=3,
                )
            fisher = partial(fisher_of_data, self.model, data, loss_function)
            self._end_task(self.model, partial(fisher, seed=self._state.tasks))
        finally:
            for hook in hooks:
                hook.remove()
            self._recover()
            self._release_model()
            del self._in_task

    def protect(
        self,
        data: Any,
        loss_function: LossFunction | None = None,
        *,
        strength: float = DEFAULT_STRENGTH,
        samples: int = 500,
    ) -> None:
        """Hold the model near what it knows now, through all later tasks.

        It adds strength · Σ (F / max F)·(θ − θ₀)² to the loss, whatever λ is. F is the
        empirical Fisher of the trainable weights, and θ₀ their values now. No weight
        changes here, and a second call adds to the first.

        :param data: a dataset or ``DataLoader`` of what the model knows. A batch is
            ``(input, target, ...)``, or a mapping of keyword arguments and ``labels``.
        :param loss_function: of the output and the target. By default, cross-entropy.
        :param strength: the weight of this term.
        :param samples: how many random samples of ``data`` F is taken on.
        """
        fisher = partial(
            fisher_of_data, self.model, data, loss_function, False, samples, 0
        )
        self._protect(self.model, fisher, strength)

    def _check_task(self, optimizer: Optimizer, data: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"task() needs a torch optimizer, got {optimizer!r}")
        if self._in_task:
            raise ValueError("a task is already running: blocks cannot be nested")
        kind = getattr(self, "_fisher_kind", "online")
        if kind != "online" and data is None:
            raise ValueError(f"fisher={kind!r} needs samples: task(optimizer, data)")
        self._verify(self.model)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._gradient is not None and _is_inside_step(optimizer):
            self._inner_steps += 1
            return None
        self._inner_steps = 0
        self._recover()
        self._follow(self.model, optimizer)
        self._gradient = self._new_gradient()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._regularise(optimizer)
            return None
        penalised = partial(self._run_closure, optimizer, closure)
        if len(args) > 1:
            return (args[0], penalised, *args[2:]), kwargs
        return args, {**kwargs, "closure": penalised}

    def _run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._regularise(optimizer)
        return loss + self._penalty if isinstance(loss, (torch.Tensor, float)) else loss

    def _regularise(self, optimizer: Optimizer) -> None:
        # GradScaler leaves it to a fused optimizer to unscale, or to skip the step.
        scale = getattr(optimizer, "grad_scale", None)
        scale = 1.0 if scale is None else scale
        gradient = self._gradient
        if gradient is None or getattr(optimizer, "found_inf", False):
            return
        if gradient.loss_scale is None:  # L-BFGS calls its closure again as it moves
            gradient.read(scale)
            self._before_move()
        gradient.penalise(scale)
        self._penalty = 0.0 if gradient.penalty is None else gradient.penalty

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._inner_steps:
            self._inner_steps -= 1
        else:
            self._after_move()
            self._gradient = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k != "_in_task"}


def _is_inside_step(optimizer: Optimizer) -> bool:
    """Whether this step was called by another, rather than after one that raised."""
    return any(
        frame.f_code.co_name == "step" and frame.f_locals.get("self") is optimizer
        for frame, _ in traceback.walk_stack(None)
    )


class RWalk(_AnyLoop, RWalkMethod):
    """Riemannian Walk for any training loop. It does not import Avalanche.

    :param model: the model that the loop trains. The other arguments are those of
        :class:`RWalkPlugin`.

    Example::

        model = SimpleMLP(input_size=64)
        rwalk = RWalk(model, ewc_lambda=0.1)
        for experience in benchmark.train_stream:
            optimizer = torch.optim.Adam(model.parameters())
            with rwalk.task(optimizer):
                for x, y, _ in torch.utils.data.DataLoader(experience.dataset, 32):
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(model(x), y).backward()
                    optimizer.step()
    """

    def __init__(
        self,
        model: nn.Module,
        ewc_lambda: float = 0.1,
        ewc_alpha: float = 0.9,
        delta_t: int = 10,
        *,
        eps: float = 1e-3,
        fisher: str = "online",
        fisher_samples: int = 500,
    ) -> None:
        self._use_model(model)
        options: Any = {"eps": eps, "fisher": fisher, "fisher_samples": fisher_samples}
        super().__init__(ewc_lambda, ewc_alpha, delta_t, **options)


class EWCPlusPlus(_AnyLoop, EWCPlusPlusMethod):
    """EWC++ for any training loop, used as :class:`RWalk` is.

    Example::

        ewc = EWCPlusPlus(torch.nn.Linear(64, 10), ewc_lambda=100)
    """

    def __init__(
        self,
        model: nn.Module,
        ewc_lambda: float = 0.1,
        ewc_alpha: float = 0.9,
        delta_t: int = 10,
        *,
        fisher: str = "online",
        fisher_samples: int = 500,
    ) -> None:
        self._use_model(model)
        super().__init__(
            ewc_lambda, ewc_alpha, delta_t, fisher=fisher, fisher_samples=fisher_samples
        )


class PathIntegral(_AnyLoop, PathIntegralMethod):
    """The path integral for any training loop, used as :class:`RWalk` is.

    Example::

        path_integral = PathIntegral(torch.nn.Linear(64, 10), si_lambda=0.1)
    """

    def __init__(
        self, model: nn.Module, si_lambda: float = 0.1, *, eps: float = 1e-3
    ) -> None:
        self._use_model(model)
        super().__init__(si_lambda, eps=eps)
