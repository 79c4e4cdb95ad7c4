"""The kinds of Fisher. Each says what it needs, and makes its own penalties."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from .._base.parameters import as_real, tracked
from .._base.samples import Samples
from ..curvature.diagonal import diagonal_fisher
from ..curvature.kronecker import Estimate, kronecker_fisher
from .lambda_search import DEFAULT_LAMBDA
from .penalties.diagonal import DiagonalPenalty, Penalty
from .penalties.kronecker import KroneckerPenalty
from .running_statistics import FISHER, RunningStatistics

# From a number of samples, and a seed, to as many random samples of the task.
DrawSamples = Callable[[int, int], Samples]

# What the mean of the tasks' Kronecker Fishers is multiplied by, so that the default λ
# suits it.
KRONECKER_SCALE = 60.0
# Beyond so many tasks, a task's weight falls no further, or long streams would fade.
_MOST_TASKS_IN_MEAN = 16
_USUAL_PULL = 0.003  # λ times the mean of a diagonal Ω


class Curvature:
    """The paper's own: F is the running mean of g², and Ω has F / max F.

    :cvar fields: the running statistics that it needs.
    :cvar needs_samples: whether a task's end takes a pass over its samples.
    :cvar needs_fixed_statistics: whether it is wrong once BatchNorm's have moved.
    :cvar is_stiff: whether SGD can overshoot on its penalty at the default λ.
    """

    penalty_class: type[Penalty] = DiagonalPenalty
    fields: tuple[str, ...] = FISHER
    needs_samples = needs_fixed_statistics = is_stiff = False
    default_samples = 500
    protection_strength = 30.0

    def window_fisher(self, statistics: RunningStatistics, alpha: float) -> Tensor:
        """Take in the window's squared gradients, and give the F that scores it."""
        statistics.update_fisher(alpha)
        return statistics.buffers["fisher"]

    def consolidated(
        self,
        penalty: Penalty,
        statistics: RunningStatistics,
        model: nn.Module,
        samples: Samples | None,
        task: int,
    ) -> Penalty:
        """Make the penalty after a task, from the bound one before it."""
        summands = [
            field for field in ("fisher", "score") if field in statistics.fields
        ]
        omega = statistics.normalised_sum(*summands)
        cast(DiagonalPenalty, penalty).consolidate(omega.items())
        return penalty

    def protection(self, samples: Samples, strength: float) -> Penalty:
        """Make strength · Σ (F / max F)·(θ − θ₀)², with the weights as they are now."""
        fisher = diagonal_fisher(samples, exact=False)
        largest = max((float(values.max()) for values in fisher.values()), default=0)
        if not largest:
            raise ValueError(
                "cannot protect: the loss has no finite gradient on this data"
            )
        penalty, scale = DiagonalPenalty(), strength / largest
        with torch.no_grad():
            penalty.bind(as_real(tracked(samples.model)), samples.model)
            penalty.consolidate((name, f * scale) for name, f in fisher.items())
        return penalty

    def fisher(
        self, penalty: Penalty, statistics: RunningStatistics
    ) -> dict[str, Tensor]:
        """Copy F, or its diagonal, by parameter name."""
        return statistics.buffers.export("fisher")

    def usual_lambda(self, mean_importance: float) -> float:
        """Guess where a search for λ should begin."""
        return _USUAL_PULL / mean_importance


class PerSampleCurvature(Curvature):
    """At a task's end, the mean square of single samples' gradients replaces F."""

    needs_samples = True

    def __init__(self, exact: bool) -> None:
        self.exact = exact

    def consolidated(
        self,
        penalty: Penalty,
        statistics: RunningStatistics,
        model: nn.Module,
        samples: Samples | None,
        task: int,
    ) -> Penalty:
        if samples is not None:
            fisher = diagonal_fisher(samples, exact=self.exact)
            statistics.buffers.assign("fisher", fisher)
        return super().consolidated(penalty, statistics, model, samples, task)


class KroneckerCurvature(Curvature):
    """The scaled mean of the tasks' Kronecker Fishers takes the place of F / max F."""

    penalty_class = KroneckerPenalty
    fields = ()  # the factors have the room of the running F
    needs_samples = needs_fixed_statistics = is_stiff = True
    default_samples = 2000
    protection_strength = 20.0

    def window_fisher(self, statistics: RunningStatistics, alpha: float) -> Tensor:
        return statistics.window_fisher()

    def consolidated(
        self,
        penalty: Penalty,
        statistics: RunningStatistics,
        model: nn.Module,
        samples: Samples | None,
        task: int,
    ) -> Penalty:
        earlier, estimate = cast(KroneckerPenalty, penalty), Estimate({}, {})
        if samples is not None:
            estimate = kronecker_fisher(samples, task, known=earlier.blocks)
        score: Mapping[str, Tensor] = {}
        if "score" in statistics.fields:
            score = statistics.normalised_sum("score")
        weight = KRONECKER_SCALE / min(task + 1, _MOST_TASKS_IN_MEAN)
        return earlier.with_task(
            model, estimate, score, task_weight=weight, scale=estimate.relative_scale()
        )

    def protection(self, samples: Samples, strength: float) -> Penalty:
        """Make strength · ½ (θ − θ₀)ᵀ F (θ − θ₀): that many times a KL divergence."""
        estimate = kronecker_fisher(samples, seed=0, holds_all_classes=True)
        with torch.no_grad():
            penalty = KroneckerPenalty().with_task(
                samples.model, estimate, {}, task_weight=strength / 2
            )
        if strength and not penalty.held_names(samples.model):
            raise ValueError(
                "cannot protect: the outputs have no gradient on this data"
            )
        penalty.rest_fisher = {}  # no task will add to it
        return penalty

    def fisher(
        self, penalty: Penalty, statistics: RunningStatistics
    ) -> dict[str, Tensor]:
        return cast(KroneckerPenalty, penalty).fisher()

    def usual_lambda(self, mean_importance: float) -> float:
        return DEFAULT_LAMBDA


CURVATURES = {  # by the argument ``fisher``
    "online": Curvature(),
    "empirical": PerSampleCurvature(exact=False),
    "exact": PerSampleCurvature(exact=True),
    "kronecker": KroneckerCurvature(),
}
