"""RWalk, EWC++ and the path integral, as Avalanche plugins."""

from __future__ import annotations

from functools import partial

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.evaluation.metric_results import MetricValue
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._avalanche.callback_order import OrderFreePlugin, runs_first, runs_last
from .._avalanche.experiences import is_online, task_key
from .._avalanche.strategies import Strategy, growing_parameters, is_multi_task
from .._base import ranks
from .._base.data_samples import DataSamples, LossFunction
from .._base.parameters import ddp_wrapper, unwrap
from .._base.types import Batch, DatasetOrLoader, Output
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
from ..regularisers.model_checks import refuse_sharded
from .lambda_choice import choose_lambda
from .step_watch import StepWatch
from .strategy_samples import samples_of_task


class _SamplesWithTasks(DataSamples):
    def call_model(self, batch: Batch) -> Output:
        return unwrap(self.model)(batch[0], int(batch[-1][0]))


class RegulariserPlugin(RegulariserHolder, OrderFreePlugin):
    """Drives a regulariser from Avalanche's callbacks."""

    def __init__(self, method: RegularisationMethod) -> None:
        super().__init__()
        self._set_method(method)
        self._watch = StepWatch()

    @property
    def _chunks_seen(self) -> int:
        return self._regulariser.chunks_seen  # which its state holds

    @_chunks_seen.setter
    def _chunks_seen(self, count: int) -> None:
        self._regulariser.chunks_seen = count

    def _helpers_as_data(self) -> Attributes:
        return {**super()._helpers_as_data(), "_watch": None}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        return {**super()._helpers_from_data(pickled), "_watch": StepWatch()}

    def _growing_parameters(self, model: nn.Module) -> set[int]:
        return growing_parameters(model)

    @property
    def lambdas(self) -> list[float]:
        """List the λ that ``"auto"`` chose for each task. The first task's is 0."""
        return list(self._regulariser.lambdas)

    def protect(
        self,
        model: nn.Module,
        data: DatasetOrLoader,
        loss_function: LossFunction | None = None,
        *,
        strength: float | None = None,
        samples: int = 500,
    ) -> None:
        """Hold the model near what it knows now, through all later tasks.

        It adds strength · Σ (F / max F)·(θ − θ₀)² to the loss, whatever λ is. F is the
        empirical Fisher of the trainable weights, and θ₀ their values now. BatchNorm
        keeps its running statistics. No weight changes here, and a second call adds to
        the first. With ``fisher="kronecker"``, the term is
        strength · ½ (θ − θ₀)ᵀ F (θ − θ₀), for that Fisher.

        :param data: a dataset or ``DataLoader`` of what the model knows. A batch is
            ``(input, target, ...)``, or a mapping of keyword arguments and ``labels``.
        :param loss_function: of the output and the target. The default is the model's
            own loss, or else cross-entropy.
        :param strength: the weight of this term: by default 30, or 20 if Kronecker.
        :param samples: how many random samples of ``data`` F is taken on.
        """
        data = data.eval() if isinstance(data, AvalancheDataset) else data
        kind = _SamplesWithTasks if is_multi_task(model) else DataSamples
        known = kind(model, data, loss_function, count=samples, seed=0)
        self._protect(known, strength)

    # ------------------------------------------------------------------ a task begins

    def before_training(self, strategy: Strategy, **kwargs: object) -> None:
        """Check a loaded state against the model."""
        self._regulariser.verify(strategy.model, growing_parameters(strategy.model))

    @runs_last
    def before_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Begin a task, unless this is a later chunk of one."""
        model, key = strategy.model, task_key(strategy.experience)
        session = self._new_session(growing_parameters(model))
        if self._begins_task:
            if self._regulariser.method.curvature.needs_samples:
                refuse_batch_statistics(model)
            refuse_sharded(model)
            _refuse_separate_ranks(model)
            session.close_window()  # of an interrupted experience
            session.begin_task(model, strategy.optimizer, key)
        else:
            self._regulariser.task_key = key
        self._watch.begin(strategy, self._regulariser)

    @runs_last
    def before_training_epoch(self, strategy: Strategy, **kwargs: object) -> None:
        """Choose λ, and keep the running sums of early stopping's best weights."""
        self._session.attach(strategy.model, strategy.optimizer)
        self._choose_lambda(strategy)
        self._watch.keep_best_states(strategy, self._session.rollback)

    def _choose_lambda(self, strategy: Strategy) -> None:
        """Choose and log λ, if it is "auto" and this task has none yet."""
        method, lambdas = self._regulariser.method, self._regulariser.lambdas
        tasks = self._regulariser.statistics.tasks
        if not method.is_automatic or len(lambdas) > tasks:
            return
        if is_online(strategy.experience):
            raise ValueError(
                f"{method.lambda_name}='auto' needs whole tasks, not an online stream"
            )
        chosen = choose_lambda(strategy, self) if tasks else 0.0
        lambdas += [0.0] * (tasks - len(lambdas)) + [chosen]
        name = f"Lambda/train_phase/train_stream/{type(self).__name__}"
        if strategy.evaluator is not None:  # a trial has none
            value = MetricValue(self, name, chosen, strategy.clock.train_iterations)
            strategy.evaluator.publish_metric_value(value)

    # ------------------------------------------------------------------ a step

    @runs_last
    def before_training_iteration(self, strategy: Strategy, **kwargs: object) -> None:
        """Keep the running sums for early stopping between iterations."""
        if self._watch.stoppers:
            self._watch.keep_best_states(strategy, self._session.rollback)

    @runs_last
    def before_backward(self, strategy: Strategy, **kwargs: object) -> None:
        """Arrange to read g, and add the penalty's gradient, as the pass ends."""
        model = strategy.model
        self._session.step_gradient(model, strategy.optimizer).watch(strategy.loss)
        ddp = ddp_wrapper(model) if torch.distributed.is_initialized() else None
        self._watch.awaits_ranks = (
            ddp is not None and not ddp.require_backward_grad_sync
        )

    @runs_first
    def after_backward(self, strategy: Strategy, **kwargs: object) -> None:
        """Add the penalty's value to ``strategy.loss``."""
        if (gradient := self._session.gradient) is not None:
            gradient.stop_watching()
            self._regulariser.latest_penalty = gradient.penalty
            strategy.loss = gradient.penalised(strategy.loss)

    @runs_last
    def before_update(self, strategy: Strategy, **kwargs: object) -> None:
        """Count the step. A gradient under ``no_sync`` joins the next one instead."""
        if not self._watch.awaits_ranks:
            self._session.before_step(strategy.optimizer)
        self._watch.before_update(strategy)

    @runs_first
    def after_update(self, strategy: Strategy, **kwargs: object) -> None:
        """Read Δθ. At the end of a window, update F and the score."""
        self._session.after_step()
        self._watch.after_update(strategy)

    def after_eval(self, strategy: Strategy, **kwargs: object) -> None:
        """Look at the model again: evaluation grows heads that no optimizer has."""
        self._session.expects_new_parameters = True

    @runs_last
    def after_training_epoch(self, strategy: Strategy, **kwargs: object) -> None:
        """Note the weights, to know them if they come back."""
        if strategy.train_epochs > 1:
            self._refuse_unseen_steps(strategy)
            self._session.rollback.note_weights(strategy.model)

    def _refuse_unseen_steps(self, strategy: Strategy) -> None:
        is_replaced = any(
            getattr(type(self), callback) is not getattr(RegulariserPlugin, callback)
            for callback in ("before_backward", "before_update")
        )
        if not is_replaced and self._watch.has_missed_steps(
            strategy, self._regulariser
        ):
            raise ValueError(
                f"{type(self).__name__} saw no step, yet the weights changed: "
                f"{type(strategy).__name__} trains without the before_backward and "
                f"before_update callbacks. Use RWalk(model).task(optimizer) around "
                f"train()."
            )

    # ------------------------------------------------------------------ a task ends

    @runs_first
    def after_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Set Ω and θ*, if the task ends here."""
        try:
            self._refuse_unseen_steps(strategy)
            if self._ends_task(strategy):
                self._session.end_task(
                    strategy.model, partial(samples_of_task, strategy)
                )
        finally:
            self._session.release()

    def _experience_ended(self, strategy: Strategy) -> None:
        """Set Ω and θ* again if another plugin has changed the weights since."""
        self._watch.end()
        try:
            self._session.end_task_again(
                strategy.model, partial(samples_of_task, strategy)
            )
        finally:
            self._new_session()


def _refuse_separate_ranks(model: nn.Module) -> None:
    if ranks.world_size() == 1:
        return
    if not any(isinstance(m, DistributedDataParallel) for m in model.modules()):
        raise ValueError(
            "the model is not wrapped in DistributedDataParallel, so each rank would "
            "get its own importances. If you reduce gradients by hand, use "
            "RWalk(model).task(optimizer), which reads them at the optimizer's step."
        )


@public
class EWCPlusPlusPlugin(RegulariserPlugin, HasFisher):
    """EWC++ (Chaudhry et al., 2018): RWalk without the score, Ω = F / max F.

    The arguments are those of :class:`RWalkPlugin`, without ``eps``.

    Example::

        plugin = EWCPlusPlusPlugin(ewc_lambda=100)
        strategy = make_strategy(plugins=[plugin])
        strategy.train(benchmark.train_stream)
        assert max(omega.max() for omega in plugin.importance.values()) == 1
    """

    def __init__(
        self,
        ewc_lambda: float | str = 0.1,
        ewc_alpha: float = 0.9,
        delta_t: int = 10,
        *,
        fisher: str = "online",
        fisher_samples: int | None = None,
    ) -> None:
        super().__init__(
            EWCPlusPlusMethod(ewc_lambda, ewc_alpha, delta_t, fisher, fisher_samples)
        )


@public
class RWalkPlugin(RegulariserPlugin, HasFisher, HasScore):
    """Riemannian Walk (Chaudhry et al., 2018, https://arxiv.org/abs/1801.10112).

    After each window of ``delta_t`` steps::

        F ← α·mean(g²) + (1 − α)·F                           (eq. 6)
        s ← s + max(0, Σ(−g·Δθ) / (½·F·(ΣΔθ)² + ε))          (from eq. 7)

    After each experience::

        S ← ½(S + s), or s the first time;   s ← 0;   θ* ← θ
        Ω ← F / max F + S / max S

    From then on the loss is L + λ Σ Ω (θ − θ*)² (eq. 8). It takes no extra pass.

    With one head and new classes, a penalty alone forgets almost all. Add
    :class:`ExemplarReplayPlugin`, or :class:`SolvedHeadPlugin` to store no samples.

    :param ewc_lambda: λ, the weight of the penalty. ``"auto"`` chooses it for each
        task, by short trials on that task, and lists its choices in ``lambdas``.
    :param ewc_alpha: α, the weight of the latest window in F.
    :param delta_t: the number of steps in a window.
    :param eps: ε.
    :param fisher: ``"online"`` is the F above. With ``"empirical"`` (true targets) or
        ``"exact"`` (expected over the model's predictions), the per-sample diagonal
        replaces F at the end of each experience. ``"kronecker"`` keeps the correlations
        within each layer, and forgets far less. It has no use for α, and BatchNorm
        keeps the running statistics of the first task.
    :param fisher_samples: the number of samples for those: by default 500 for a
        diagonal, and 2,000 for the Kronecker factors.

    Example::

        plugin = RWalkPlugin(ewc_lambda=0.1)
        strategy = make_strategy(plugins=[plugin])
        strategy.train(benchmark.train_stream)
        for name, omega in plugin.importance.items():
            print(name, omega.mean(), plugin.fisher[name].mean())
    """

    def __init__(
        self,
        ewc_lambda: float | str = 0.1,
        ewc_alpha: float = 0.9,
        delta_t: int = 10,
        *,
        eps: float = 1e-3,
        fisher: str = "online",
        fisher_samples: int | None = None,
    ) -> None:
        super().__init__(
            RWalkMethod(ewc_lambda, ewc_alpha, delta_t, fisher, fisher_samples, eps)
        )


@public
class PathIntegralPlugin(RegulariserPlugin, HasPathIntegral):
    """The path integral (Zenke et al., 2017), the PI of the RWalk paper.

    After each experience, with sums over all of its steps::

        Ω ← Ω + max(0, Σ(−g·Δθ) / ((ΣΔθ)² + ε));   θ* ← θ

    :param si_lambda: λ, the weight of the penalty, or ``"auto"``. Ω is not normalised.
    :param eps: ε.

    Example::

        plugin = PathIntegralPlugin(si_lambda=0.1)
        strategy = make_strategy(plugins=[plugin])
        strategy.train(benchmark.train_stream)
        print(plugin.penalty())
    """

    def __init__(self, si_lambda: float | str = 0.1, *, eps: float = 1e-3) -> None:
        super().__init__(PathIntegralMethod(si_lambda, eps))
