"""What a regulariser's plugin has to notice of a strategy, besides its gradients."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._avalanche.strategies import Strategy, overrides
from .._base.checksums import weights_checksum
from ..regularisers.regulariser import Regulariser
from ..regularisers.rollback import Rollback


class StepWatch:
    """Notices early stopping's best weights, and steps that go round the penalty.

    :ivar stoppers: the plugins that have a ``best_state``, as ``EarlyStoppingPlugin``.
    :ivar awaits_ranks: whether the latest backward pass was under DDP's ``no_sync``.
    """

    def __init__(self) -> None:
        self.stoppers: list[Any] = []
        self.awaits_ranks = False
        self._best_states: dict[int, object] = {}  # by place among the stoppers
        self._start: tuple[int, str] | None = None  # the iteration, and the weights
        self._may_use_closure = False
        self._has_seen_pass = False
        self._pass_hook: RemovableHandle | None = None

    def begin(self, strategy: Strategy, regulariser: Regulariser) -> None:
        """Call at the start of an experience."""
        self.end()
        self.stoppers = [
            plugin for plugin in strategy.plugins if hasattr(plugin, "best_state")
        ]
        if not regulariser.statistics.task_steps:
            self._start = strategy.clock.train_iterations, weights_checksum(
                strategy.model
            )
        methods = "optimizer_step", "training_epoch"
        self._may_use_closure = any(overrides(strategy, name) for name in methods)

    def end(self) -> None:
        """Let go of the strategy's parts."""
        self.stoppers, self._best_states, self._start = [], {}, None
        if self._pass_hook is not None:
            self._pass_hook.remove()
            self._pass_hook = None

    def keep_best_states(self, strategy: Strategy, rollback: Rollback) -> None:
        """Keep the state at each stopper's best weights. Call it after the stoppers."""
        for place, stopper in enumerate(self.stoppers):
            best = stopper.best_state
            if best is not None and best is not self._best_states.get(place):
                self._best_states[place] = best
                rollback.note_weights(strategy.model, keep=True, pin=place)

    def has_missed_steps(self, strategy: Strategy, regulariser: Regulariser) -> bool:
        """Tell whether iterations have changed the weights, with no step counted."""
        if self._start is None or regulariser.statistics.task_steps:
            self._start = None
            return False
        iterations, weights = self._start
        has_trained = strategy.clock.train_iterations > iterations
        return has_trained and weights_checksum(strategy.model) != weights

    def before_update(self, strategy: Strategy) -> None:
        """Watch for a backward pass, which from now on only a closure makes."""
        self._has_seen_pass = False
        if self._may_use_closure and self._pass_hook is None:
            groups = strategy.optimizer.param_groups
            for weight in (p for group in groups for p in group["params"]):
                if weight.requires_grad and weight.grad is not None:
                    self._pass_hook = weight.register_post_accumulate_grad_hook(
                        self._note_pass
                    )
                    break

    def _note_pass(self, weight: Tensor) -> None:
        self._has_seen_pass = True

    def after_update(self, strategy: Strategy) -> None:
        """Refuse an update that has computed gradients of its own."""
        if self._has_seen_pass:
            raise ValueError(
                f"{type(strategy).__name__} runs a backward pass inside the "
                f"optimizer's step, as a closure does, and that loss lacks the "
                f"penalty. RWalk(model).task(optimizer) around train() adds it to "
                f"closures."
            )
