"""The regularisers for any training loop, driven by hooks on its optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._base.checksums import weights_checksum
from .._base.data_samples import DataSamples, LossFunction
from .._base.types import DatasetOrLoader
from .._stored.pickles import Attributes, public
from ..curvature.diagonal import refuse_batch_statistics
from ..regularisers.holder import (
    HasFisher,
    HasPathIntegral,
    HasScore,
    RegulariserHolder,
)
from ..regularisers.methods import (
    EWCPlusPlusMethod,
    PathIntegralMethod,
    RegularisationMethod,
    RWalkMethod,
)
from .optimizer_hooks import regularised_steps, state_in_checkpoints


class _AnyLoop(RegulariserHolder):
    _is_in_task = False

    def __init__(self, model: nn.Module, method: RegularisationMethod) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be a torch.nn.Module, got {model!r}")
        self.model = model
        self._set_method(method)

    def _check_method(self, method: RegularisationMethod) -> None:
        if method.is_automatic:
            raise ValueError(
                f"{method.lambda_name}='auto' needs a training that it can repeat, and "
                f"so is for the plugins alone"
            )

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

        Inside the block, the optimizer's ``state_dict`` holds this object's state, so
        a trainer's own checkpoints resume it.

        :param data: the task's dataset or ``DataLoader``, unless the Fisher is online.
        :param loss_function: of the output and the target, for that Fisher. The
            default is the model's own loss, or else cross-entropy.
        """
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        self._check_task(optimizer, data)
        model, session = self.model, self._session
        self._is_in_task = True
        try:
            session.begin_task(model, optimizer, task_key=[])
            first_weights = weights_checksum(model)
            checkpoints = state_in_checkpoints(session, model, optimizer)
            with checkpoints, regularised_steps(session, model, optimizer):
                yield
            if not self._regulariser.statistics.task_steps:
                self._report_no_step(weights_checksum(model) != first_weights)
            with self._where_it_trained():
                session.end_task(
                    model, partial(DataSamples, model, data, loss_function)
                )
        finally:
            self._new_session()
            self._is_in_task = False

    @contextmanager
    def _where_it_trained(self) -> Iterator[None]:
        """Put the model back on its device for the Fisher's pass.

        Lightning has moved it to the CPU by the time that ``fit`` returns.
        """
        regulariser, weights = self._regulariser, self.model.parameters()
        trained_on = regulariser.statistics.device_of_last_step
        is_on_cpu = all(weight.is_cpu for weight in weights)
        has_left = is_on_cpu and trained_on.type != "cpu"
        if not (has_left and regulariser.method.curvature.needs_samples):
            yield
            return
        try:
            self.model.to(trained_on)
            yield
        finally:
            self.model.cpu()

    def protect(
        self,
        data: DatasetOrLoader,
        loss_function: LossFunction | None = None,
        *,
        strength: float | None = None,
        samples: int = 500,
    ) -> None:
        """Hold the model near what it knows now, as ``RWalkPlugin.protect`` does."""
        known = DataSamples(self.model, data, loss_function, count=samples, seed=0)
        self._protect(known, strength)

    def _check_task(self, optimizer: Optimizer, data: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"task() needs a torch optimizer, got {optimizer!r}")
        if self._is_in_task:
            raise ValueError("a task is already running: blocks cannot be nested")
        if self._regulariser.method.curvature.needs_samples:
            if data is None:
                raise ValueError("this Fisher needs samples: task(optimizer, data)")
            refuse_batch_statistics(self.model)
        self._regulariser.verify(self.model)

    def _report_no_step(self, weights_changed: bool) -> None:
        seen = f"{type(self).__name__} saw no step in this task"
        if weights_changed:
            raise ValueError(
                f"{seen}, yet the weights changed, and so without the penalty. The "
                f"loop must call step() on the optimizer given to task(), in this "
                f"process: launch several with torchrun."
            )
        warnings.warn(f"{seen}, so it changes nothing", stacklevel=4)

    def _helpers_as_data(self) -> Attributes:
        return {**super()._helpers_as_data(), "_is_in_task": False}


@public
class RWalk(_AnyLoop, HasFisher, HasScore):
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
        fisher_samples: int | None = None,
    ) -> None:
        method = RWalkMethod(
            ewc_lambda, ewc_alpha, delta_t, fisher, fisher_samples, eps
        )
        super().__init__(model, method)


@public
class EWCPlusPlus(_AnyLoop, HasFisher):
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
        fisher_samples: int | None = None,
    ) -> None:
        method = EWCPlusPlusMethod(
            ewc_lambda, ewc_alpha, delta_t, fisher, fisher_samples
        )
        super().__init__(model, method)


@public
class PathIntegral(_AnyLoop, HasPathIntegral):
    """The path integral for any training loop, used as :class:`RWalk` is.

    Example::

        path_integral = PathIntegral(torch.nn.Linear(64, 10), si_lambda=0.1)
    """

    def __init__(
        self, model: nn.Module, si_lambda: float = 0.1, *, eps: float = 1e-3
    ) -> None:
        super().__init__(model, PathIntegralMethod(si_lambda, eps))
