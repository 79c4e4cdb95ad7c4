"""RWalk, EWC++ and the path integral: their arguments, and what Ω is in each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from .checks import check_choice, check_count, check_number
from .fisher import diagonal_fisher
from .kronecker.estimate import Estimate, kronecker_fisher
from .kronecker.penalty import KroneckerPenalty
from .penalty import DiagonalPenalty, Penalty
from .running_statistics import FISHER, PATH, RunningStatistics
from .samples import Samples

# From a number of samples, and a seed, to as many random samples of the task.
DrawSamples = Callable[[int, int], Samples]

FISHERS = ("online", "empirical", "exact", "kronecker")
# What the mean of the tasks' Kronecker Fishers is multiplied by, so that the default λ
# suits it.
KRONECKER_SCALE = 60.0
# Beyond so many tasks, a task's weight falls no further, or long streams would fade.
_MOST_TASKS_IN_MEAN = 16


def _check_eps(eps: Any) -> float:
    if not check_number("eps", eps):
        raise ValueError(f"eps must be above 0, got {eps!r}")
    return float(eps)


@dataclass
class Method(ABC):
    """How running statistics become Ω. A method has arguments, and no state."""

    kind: ClassVar[str]  # names the format of the state
    lambda_name: ClassVar[str]  # what users call λ

    strength: float | str  # λ, or "auto"

    def __post_init__(self) -> None:
        if not self.is_automatic:
            self.strength = check_number(self.lambda_name, self.strength)

    @property
    def is_automatic(self) -> bool:
        """Whether λ is chosen for each task."""
        return isinstance(self.strength, str) and self.strength == "auto"

    @property
    @abstractmethod
    def fields(self) -> tuple[str, ...]:
        """The running statistics that it needs."""

    @property
    def is_kronecker(self) -> bool:
        """Whether its penalties are Kronecker-factored, and not diagonal."""
        return False

    @property
    def needs_samples(self) -> bool:
        """Whether Ω takes a pass over samples of the task."""
        return False

    @abstractmethod
    def ends_window(self, steps: int) -> bool:
        """Whether a window is full with this many steps."""

    @abstractmethod
    def use_window(self, statistics: RunningStatistics) -> None:
        """Update F and the score from the window."""

    @abstractmethod
    def consolidated(
        self,
        penalty: Any,
        statistics: RunningStatistics,
        model: nn.Module,
        draw: DrawSamples | None,
        task: int,
    ) -> Penalty:
        """The penalty after a task, from the bound one before it.

        Given that one again, it gives the result for the weights as they are then.

        :param task: the task's number, from 0. It seeds the samples.
        """

    def new_penalty(self) -> Penalty:
        """The penalty before any task."""
        return KroneckerPenalty() if self.is_kronecker else DiagonalPenalty()


@dataclass
class EWCPlusPlusMethod(Method):
    """Ω = F / max F, or else the scaled mean of the tasks' Kronecker Fishers."""

    kind: ClassVar[str] = "EWCPlusPlusPlugin"
    lambda_name: ClassVar[str] = "ewc_lambda"

    alpha: float
    delta_t: int
    fisher: str
    fisher_samples: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self.alpha = check_number("ewc_alpha", self.alpha, high=1)
        self.delta_t = check_count("delta_t", self.delta_t, low=1)
        check_choice("fisher", self.fisher, FISHERS)
        if self.fisher_samples is None:
            self.fisher_samples = 2000 if self.is_kronecker else 500
        self.fisher_samples = check_count("fisher_samples", self.fisher_samples, low=1)

    @property
    def fields(self) -> tuple[str, ...]:
        return () if self.is_kronecker else FISHER

    @property
    def is_kronecker(self) -> bool:
        return self.fisher == "kronecker"

    @property
    def needs_samples(self) -> bool:
        return self.fisher != "online"

    def ends_window(self, steps: int) -> bool:
        return steps >= self.delta_t

    def use_window(self, statistics: RunningStatistics) -> None:
        if not self.is_kronecker:
            statistics.note_used()
            statistics.update_fisher(self.alpha)

    def consolidated(
        self,
        penalty: Any,
        statistics: RunningStatistics,
        model: nn.Module,
        draw: DrawSamples | None,
        task: int,
    ) -> Penalty:
        samples = (
            draw(self.fisher_samples, task) if draw and self.needs_samples else None
        )
        if self.is_kronecker:
            estimate = Estimate({}, {})
            if samples is not None:
                estimate = kronecker_fisher(samples, task, known=penalty.blocks)
            score = self._score(statistics)
            weight = KRONECKER_SCALE / min(task + 1, _MOST_TASKS_IN_MEAN)
            return penalty.with_task(
                model,
                estimate,
                score,
                task_weight=weight,
                scale=estimate.relative_scale(),
            )
        if samples is not None:
            fisher = diagonal_fisher(samples, exact=self.fisher == "exact")
            statistics.buffers.assign("fisher", fisher)
        summands = (field for field in ("fisher", "score") if field in self.fields)
        penalty.consolidate(statistics.normalised_sum(*summands).items())
        return penalty

    def _score(self, statistics: RunningStatistics) -> Mapping[str, Tensor]:
        """S / max S, if the method has a score."""
        return statistics.normalised_sum("score") if "score" in self.fields else {}


@dataclass
class RWalkMethod(EWCPlusPlusMethod):
    """Ω = F / max F + S / max S, the weight of (θ − θ*)² in eq. 8.

    A Kronecker Fisher takes the place of F / max F.
    """

    kind: ClassVar[str] = "RWalkPlugin"

    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.eps = _check_eps(self.eps)

    @property
    def fields(self) -> tuple[str, ...]:
        return ("squares", *PATH) if self.is_kronecker else FISHER + PATH

    def use_window(self, statistics: RunningStatistics) -> None:
        # S ← ½(S + s) is done as the task runs, which saves a buffer for s.
        statistics.scale("score", statistics.note_used(), 0.5)
        if self.is_kronecker:  # the factors have the room of the running F
            fisher = statistics.window_fisher()
        else:
            statistics.update_fisher(self.alpha)
            fisher = statistics.buffers["fisher"]
        share = 0.5 if statistics.tasks else 1.0
        statistics.add_riemannian_score(fisher, self.eps, share)


@dataclass
class PathIntegralMethod(Method):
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
        penalty: Any,
        statistics: RunningStatistics,
        model: nn.Module,
        draw: DrawSamples | None,
        task: int,
    ) -> Penalty:
        penalty.consolidate(statistics.buffers.views["score"].items())
        return penalty


METHODS: dict[str, Callable[..., Method]] = {
    method.kind: method
    for method in (EWCPlusPlusMethod, RWalkMethod, PathIntegralMethod)
}
