"""RWalk, EWC++ and the path integral, as Avalanche plugins."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.distributed import DistributedHelper
from avalanche.evaluation.metric_results import MetricValue
from torch import nn

from .._avalanche.callback_order import OrderFreePlugin, runs_first, runs_last
from .._avalanche.early_stopping import EarlierWeights
from .._avalanche.experiences import count_part, ends_task, is_online, task_key
from .._avalanche.strategies import Strategy, growing_parameters, is_multi_task
from ..core.methods import EWCPlusPlusMethod, PathIntegralMethod, RWalkMethod
from ..core.parameters import ddp_wrapper, unwrap, weights_fingerprint
from ..core.plain_data import LossFunction, fisher_of_data
from ..core.protection import DEFAULT_STRENGTH
from ..core.regulariser import Regulariser
from .fisher_pass import fisher_of_task
from .lambda_choice import choose_lambda


class RegulariserPlugin(Regulariser, OrderFreePlugin):
    """Drives a regulariser from Avalanche's callbacks."""

    def _reset(self) -> None:
        super()._reset()
        self._earlier_weights = EarlierWeights()
        self._consolidated_at: bytes | None = None  # a fingerprint of the weights
        self._has_unseen_batches = False  # whose step has reached no callback here
        self._last_task_steps = 0
        self._awaits_other_ranks = False

    def _may_grow(self, model: nn.Module) -> set[int]:
        return growing_parameters(model)

    def _check_lambda(self, value: Any) -> float | str:
        is_auto = isinstance(value, str) and value == "auto"
        return value if is_auto else super()._check_lambda(value)

    @property
    def lambdas(self) -> list[float]:
        """The λ that ``"auto"`` chose for each task. The first task's is 0."""
        return list(self._lambdas)

    def protect(
        self,
        model: nn.Module,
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

        def call_with_task(batch: Any) -> Any:
            return unwrap(model)(batch[0], int(batch[-1][0]))

        data = data.eval() if isinstance(data, AvalancheDataset) else data
        call_model = call_with_task if is_multi_task(model) else None
        arguments = model, data, loss_function, False, samples, 0, call_model
        self._protect(model, partial(fisher_of_data, *arguments), strength)

    # ------------------------------------------------------------------ a task begins

    def _choose_lambda(self, strategy: Strategy) -> None:
        """If λ is "auto" and this task has none yet, choose one and log it."""
        tasks = self._state.tasks
        if getattr(self, self._lambda_name) != "auto" or len(self._lambdas) > tasks:
            return
        if is_online(strategy.experience):
            raise ValueError(
                f"{self._lambda_name}='auto' needs whole tasks, not an online stream"
            )
        chosen = choose_lambda(strategy, self) if tasks else 0.0
        self._lambdas += [0.0] * (tasks - len(self._lambdas)) + [chosen]
        name = f"Lambda/train_phase/train_stream/{type(self).__name__}"
        if strategy.evaluator is not None:  # a trial has none
            value = MetricValue(self, name, chosen, strategy.clock.train_iterations)
            strategy.evaluator.publish_metric_value(value)

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Check a loaded state against the model."""
        self._verify(strategy.model)

    @runs_last
    def before_training_exp(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """Begin a task, unless this is a later part of one."""
        self._recover()
        self._parts = count_part(strategy.experience, self._parts)
        self._earlier_weights = EarlierWeights(strategy.plugins)
        self._has_unseen_batches = False
        if self._parts > 1:
            self._task_key = task_key(strategy.experience)
            return
        self._bind(strategy.model)
        self._close_window()  # of an interrupted experience
        self._begin_task(strategy.model, task_key(strategy.experience))
        if DistributedHelper.world_size > 1 and not ddp_wrapper(strategy.model):
            warnings.warn(
                "the model is not wrapped in DistributedDataParallel, so each rank "
                "gets its own weights and importances",
                stacklevel=2,
            )

    # ------------------------------------------------------------------ a step

    @runs_last
    def before_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Arrange to read g, and add the penalty's gradient, as the pass ends."""
        self._follow(strategy.model, strategy.optimizer)
        self._gradient = self._gradient or self._new_gradient()
        self._gradient.watch(strategy.loss)
        ddp = ddp_wrapper(strategy.model)
        self._awaits_other_ranks = bool(ddp and not ddp.require_backward_grad_sync)

    @runs_first
    def after_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Add the penalty's value to ``strategy.loss``."""
        self._penalty = 0.0
        if self._gradient is not None:
            self._gradient.stop_watching()
            if self._gradient.penalty is not None:
                self._penalty = self._gradient.penalty
                strategy.loss = strategy.loss + self._penalty

    @runs_last
    def before_update(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Count the step. A gradient under ``no_sync`` joins the next one instead."""
        if not self._awaits_other_ranks:
            self._before_move()

    @runs_first
    def after_update(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Read Δθ. At the end of a window, update F and the score."""
        self._after_move()

    def after_eval(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Look at the model again: evaluation grows heads that no optimizer has."""
        self._optimizer_contents = None

    # ------------------------------------------------------------------ early stopping

    @runs_last
    def before_training_epoch(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """Choose λ. Keep the state with the best weights, and go back when they do."""
        self._choose_lambda(strategy)
        self._follow_early_stopping(strategy)

    @runs_last
    def before_training_iteration(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """The same, for early stopping between iterations."""
        if self._earlier_weights.stoppers:
            self._follow_early_stopping(strategy)
        self._has_unseen_batches = not self._state.task_steps

    @runs_last
    def after_training_epoch(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """Note the weights, to know them if they come back."""
        self._earlier_weights.note_epoch(strategy, self._state.task_steps)

    def _follow_early_stopping(self, strategy: Strategy) -> None:
        steps = self._state.task_steps
        if self._earlier_weights.note_best(strategy, steps, self._state.state_dict):
            self._roll_back(strategy, steps)

    def _roll_back(self, strategy: Strategy, steps: int) -> bool:
        name = type(self).__name__
        state = self._earlier_weights.state_to_restore(strategy, steps, name)
        if state is not None:
            self._state.load_state_dict(state)
            self._release_model()
            self._has_unseen_batches = False
        return state is not None

    # ------------------------------------------------------------------ a task ends

    @runs_first
    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """At the end of a task, set Ω and θ*."""
        self._recover()
        if self._has_unseen_batches and not self._state.task_steps:
            warnings.warn(
                f"{type(self).__name__} saw no step, and so does nothing: "
                f"{type(strategy).__name__} trains without the before_backward and "
                f"before_update callbacks, or without gradients",
                stacklevel=2,
            )
        self._roll_back(strategy, self._state.task_steps)
        self._last_task_steps, self._consolidated_at = self._state.task_steps, None
        if self._state.task_steps and ends_task(strategy.experience, self._parts):
            self._end_task(strategy.model, self._per_sample_fisher(strategy))
            self._consolidated_at = weights_fingerprint(strategy.model)
        self._release_model()

    def _experience_ended(self, strategy: Strategy) -> None:
        """Set Ω and θ* again if another plugin has changed the weights since."""
        earlier = self._consolidated_at
        if earlier is not None and earlier != weights_fingerprint(strategy.model):
            if self._roll_back(strategy, self._last_task_steps):
                self._end_task(strategy.model, self._per_sample_fisher(strategy))
            else:
                self._consolidate(strategy.model, self._per_sample_fisher(strategy, -1))
            self._release_model()
        self._earlier_weights, self._consolidated_at = EarlierWeights(), None

    def _per_sample_fisher(self, strategy: Strategy, task_offset: int = 0) -> Any:
        return partial(fisher_of_task, strategy, seed=self._state.tasks + task_offset)


class EWCPlusPlusPlugin(EWCPlusPlusMethod, RegulariserPlugin):
    """EWC++ (Chaudhry et al., 2018): RWalk without the score, Ω = F / max F.

    The arguments are those of :class:`RWalkPlugin`, without ``eps``.

    Example::

        plugin = EWCPlusPlusPlugin(ewc_lambda=100)
        strategy = make_strategy(plugins=[plugin])
        strategy.train(benchmark.train_stream)
        assert max(omega.max() for omega in plugin.importance.values()) == 1
    """


class RWalkPlugin(RWalkMethod, RegulariserPlugin):
    """Riemannian Walk (Chaudhry et al., 2018, https://arxiv.org/abs/1801.10112).

    After each window of ``delta_t`` steps::

        F ← α·mean(g²) + (1 − α)·F                           (eq. 6)
        s ← s + max(0, Σ(−g·Δθ) / (½·F·(ΣΔθ)² + ε))          (from eq. 7)

    After each experience::

        S ← ½(S + s), or s the first time;   s ← 0;   θ* ← θ
        Ω ← F / max F + S / max S

    From then on the loss is L + λ Σ Ω (θ − θ*)² (eq. 8). It takes no extra pass.

    :param ewc_lambda: λ, the weight of the penalty. ``"auto"`` chooses it for each
        task, by short trials on that task, and lists its choices in ``lambdas``.
    :param ewc_alpha: α, the weight of the latest window in F.
    :param delta_t: the number of steps in a window.
    :param eps: ε.
    :param fisher: ``"online"`` is the F above. With ``"empirical"`` (true targets) or
        ``"exact"`` (expected over the model's predictions), the per-sample diagonal
        replaces F at the end of each experience.
    :param fisher_samples: the number of samples for that diagonal.

    Example::

        plugin = RWalkPlugin(ewc_lambda=0.1)
        strategy = make_strategy(plugins=[plugin])
        strategy.train(benchmark.train_stream)
        for name, omega in plugin.importance.items():
            print(name, omega.mean(), plugin.fisher[name].mean())
    """


class PathIntegralPlugin(PathIntegralMethod, RegulariserPlugin):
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
