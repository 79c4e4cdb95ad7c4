"""How much the penalty costs each new task, as an Avalanche metric."""

from __future__ import annotations

import math
from collections import defaultdict
from copy import deepcopy

import torch
from avalanche.evaluation.metric_definitions import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from torch import Tensor, nn

from ..._avalanche.experiences import is_online
from ..._avalanche.strategies import Strategy, heads_of_batch
from ..._avalanche.trials import trial_steps
from ..._base.checks import check_number
from ..._base.labels import is_classification
from ..._base.parameters import tracked
from ..._stored.pickles import public
from ..._stored.states import State, format_header, upgraded
from ..lambda_choice import trial_at
from ..loss_shaping import shaped_logits
from ..regularisers import RegulariserPlugin


def capacity_metrics(
    plugin: RegulariserPlugin, *, trial_length: float = 0.25
) -> list[CapacityMetrics]:
    """Make a metric of whether the network is running out of room.

    Before each task, two copies of the strategy train briefly on the same batches: one
    under the penalty, and one with λ = 0. After the task, this emits::

        PenaltyCost/train_phase/train_stream
        HeldBack/train_phase/train_stream/<layer>

    ``PenaltyCost`` is the free copy's accuracy on those batches less the other's, as a
    fraction. It estimates the part of intransigence that the penalty causes.
    ``HeldBack`` is the share of the free copy's movement that a layer did not make.

    :param plugin: the strategy's regulariser.
    :param trial_length: each copy's steps, as a share of the task's.
    :return: a list of one metric. It has ``costs`` and ``held_back``, with an entry for
        each task, and ``state_dict()`` and ``load_state_dict(state)``.

    Example::

        from avalanche.training.plugins import EvaluationPlugin

        rwalk = RWalkPlugin(10)
        (capacity,) = capacity_metrics(rwalk)
        strategy = make_strategy(plugins=[rwalk], evaluator=EvaluationPlugin(capacity))
        strategy.train(benchmark.train_stream)
        print(capacity.costs)
    """
    if not isinstance(plugin, RegulariserPlugin):
        raise ValueError(
            f"plugin must be one of the regulariser plugins, got {plugin!r}"
        )
    return [CapacityMetrics(plugin, check_number("trial_length", trial_length, high=1))]


@public
class CapacityMetrics(PluginMetric):
    """What :func:`capacity_metrics` returns.

    Example::

        assert isinstance(capacity_metrics(RWalkPlugin())[0], CapacityMetrics)
    """

    def __init__(self, plugin: RegulariserPlugin, trial_length: float) -> None:
        super().__init__()
        self._plugin, self._trial_length = plugin, trial_length
        self.reset()

    def reset(self) -> None:
        """Forget all tasks."""
        self.costs: list[float] = []
        self.held_back: list[dict[str, float]] = []
        self._pending: tuple[float, dict[str, float]] | None = None

    def result(self) -> list[float]:
        """Give the penalty's cost for each task."""
        return list(self.costs)

    def before_training_exp(self, strategy: Strategy) -> None:
        if not any(plugin is self._plugin for plugin in strategy.plugins):
            raise ValueError(
                "capacity_metrics was given a plugin that the strategy lacks"
            )
        if is_online(strategy.experience):
            raise ValueError("capacity_metrics needs whole tasks, not an online stream")
        self._pending = None

    def before_training_epoch(self, strategy: Strategy) -> None:
        if self._pending is not None:
            return
        plugin, steps = self._plugin, trial_steps(strategy, self._trial_length)
        plugin._choose_lambda(strategy)
        strength = plugin._regulariser.strength
        if not plugin._regulariser.statistics.tasks or not strength or not steps:
            self._pending = 0.0, _held_back(
                strategy.model, strategy.model, strategy.model
            )
            return
        held, free = (
            trial_at(strategy, plugin, s, _accuracy, steps) for s in (strength, 0)
        )
        self._pending = free.final - held.final, _held_back(
            strategy.model, held.strategy.model, free.strategy.model
        )

    def after_training_exp(self, strategy: Strategy) -> list[MetricValue]:
        if self._pending is None:
            return []
        (cost, layers), self._pending = self._pending, None
        self.costs.append(cost)
        self.held_back.append(layers)
        values = {
            f"HeldBack/train_phase/train_stream/{n}": v for n, v in layers.items()
        }
        values["PenaltyCost/train_phase/train_stream"] = cost
        x = strategy.clock.train_iterations
        return [MetricValue(self, name, value, x) for name, value in values.items()]

    def state_dict(self) -> State:
        """Give the values so far."""
        values = {"costs": self.costs, "held_back": self.held_back}
        return {**format_header("capacity_metrics"), **deepcopy(values)}

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned."""
        state = upgraded(state, "capacity_metrics")
        self.costs, self.held_back = deepcopy((state["costs"], state["held_back"]))


def _accuracy(strategy: Strategy) -> Tensor:
    output, labels = strategy.mb_output, strategy.mb_y
    if not is_classification(output, labels):
        raise ValueError("capacity_metrics needs logits, and one class label a sample")
    logits = shaped_logits(
        strategy, output, heads_of_batch(strategy), labels, in_loss=False
    )
    return (logits.argmax(1) == labels).float().mean()


@torch.no_grad()
def _held_back(start: nn.Module, held: nn.Module, free: nn.Module) -> dict[str, float]:
    """Compute 1 − ‖held − start‖ / ‖free − start‖ for each layer, and at least 0."""
    squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    ends = tracked(held), tracked(free)
    for name, origin in tracked(start).items():
        for which, end in enumerate(ends):
            distance = float((end[name] - origin).abs().float().square().sum())
            squares[name.rpartition(".")[0] or name][which] += distance
    return {
        layer: max(0.0, 1 - math.sqrt(moved / free_moved)) if free_moved else 0.0
        for layer, (moved, free_moved) in squares.items()
    }
