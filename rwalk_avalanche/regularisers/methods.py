"""RWalk, EWC++ and the path integral: their arguments, and what Ω is in each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, cast

from torch import nn

from .._base.checks import check_choice, check_count, check_number
from .curvatures import CURVATURES, Curvature, DrawSamples
from .penalties.diagonal import DiagonalPenalty, Penalty
from .running_statistics import PATH, RunningStatistics


def _check_eps(eps: float) -> float:
    if not check_number("eps", eps):
        raise ValueError(f"eps must be above 0, got {eps!r}")
    return float(eps)


@dataclass
class RegularisationMethod(ABC):
    """How running statistics become Ω. A method has arguments, and no state."""

    kind: ClassVar[str]  # names the format of the state
    lambda_name: ClassVar[str]  # what users call λ

    strength: float | str  # λ, or "auto"

    def __post_init__(self) -> None:
        if not self.is_automatic:
            self.strength = check_number(self.lambda_name, self.strength)

    @property
    def is_automatic(self) -> bool:
        """Tell whether λ is chosen for each task."""
        return isinstance(self.strength, str) and self.strength == "auto"

    @property
    def curvature(self) -> Curvature:
        return CURVATURES["online"]

    @property
    @abstractmethod
    def fields(self) -> tuple[str, ...]:
        """Name the running statistics that it needs."""

    @abstractmethod
    def ends_window(self, steps: int) -> bool:
        """Tell whether a window is full with this many steps."""

    @abstractmethod
    def use_window(self, statistics: RunningStatistics) -> None:
        """Update F and the score from the window."""

    @abstractmethod
    def consolidated(
        self,
        penalty: Penalty,
        statistics: RunningStatistics,
        model: nn.Module,
        draw: DrawSamples | None,
        task: int,
    ) -> Penalty:
        """Make the penalty after a task, from the bound one before it.

        Given that one again, it gives the result for the weights as they are then.

        :param task: the task's number, from 0. It seeds the samples.
        """


@dataclass
class EWCPlusPlusMethod(RegularisationMethod):
    """Ω is the Fisher alone."""

    kind: ClassVar[str] = "EWCPlusPlusPlugin"
    lambda_name: ClassVar[str] = "ewc_lambda"

    alpha: float
    delta_t: int
    fisher: str
    fisher_samples: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.alpha = check_number("ewc_alpha", self.alpha, high=1)
        self.delta_t = check_count("delta_t", self.delta_t, low=1)
        check_choice("fisher", self.fisher, CURVATURES)
        if self.fisher_samples is not None:
            self.fisher_samples = check_count("fisher_samples", self.fisher_samples, 1)

    @property
    def curvature(self) -> Curvature:
        return CURVATURES[self.fisher]

    @property
    def fields(self) -> tuple[str, ...]:
        return self.curvature.fields

    def ends_window(self, steps: int) -> bool:
        return steps >= self.delta_t

    def use_window(self, statistics: RunningStatistics) -> None:
        if self.fields:
            statistics.note_used()
            statistics.update_fisher(self.alpha)

    def consolidated(
        self,
        penalty: Penalty,
        statistics: RunningStatistics,
        model: nn.Module,
        draw: DrawSamples | None,
        task: int,
    ) -> Penalty:
        curvature, samples = self.curvature, None
        if draw and curvature.needs_samples:
            samples = draw(self.fisher_samples or curvature.default_samples, task)
        return curvature.consolidated(penalty, statistics, model, samples, task)


@dataclass
class RWalkMethod(EWCPlusPlusMethod):
    """Ω = F / max F + S / max S, the weight of (θ − θ*)² in eq. 8."""

    kind: ClassVar[str] = "RWalkPlugin"

    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.eps = _check_eps(self.eps)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(["squares", *self.curvature.fields, *PATH]))

    def use_window(self, statistics: RunningStatistics) -> None:
        # S ← ½(S + s) is done as the task runs, which saves a buffer for s.
        statistics.scale("score", statistics.note_used(), 0.5)
        fisher = self.curvature.window_fisher(statistics, self.alpha)
        share = 0.5 if statistics.tasks else 1.0
        statistics.add_riemannian_score(fisher, self.eps, share)


@dataclass
class PathIntegralMethod(RegularisationMethod):
    """Ω is the sum of each task's path integral (Zenke et al., 2017)."""

    kind: ClassVar[str] = "PathIntegralPlugin"
    lambda_name: ClassVar[str] = "si_lambda"

    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.eps = _check_eps(self.eps)

    @property
    def fields(self) -> tuple[str, ...]:
        return PATH

    def ends_window(self, steps: int) -> bool:
        return False  # the window is the whole task

    def use_window(self, statistics: RunningStatistics) -> None:
        statistics.add_euclidean_score(self.eps)

    def consolidated(
        self,
        penalty: Penalty,
        statistics: RunningStatistics,
        model: nn.Module,
        draw: DrawSamples | None,
        task: int,
    ) -> Penalty:
        omega = statistics.buffers.views["score"]
        cast(DiagonalPenalty, penalty).consolidate(omega.items())
        return penalty


METHODS: dict[str, Callable[..., RegularisationMethod]] = {
    method.kind: method
    for method in (EWCPlusPlusMethod, RWalkMethod, PathIntegralMethod)
}
