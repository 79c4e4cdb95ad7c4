"""RWalk, EWC++ and the path integral: their arguments, and what Ω is in each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from .checks import check_choice, check_count, check_number
from .fisher import diagonal_fisher
from .running_statistics import FISHER, PATH, RunningStatistics
from .samples import Samples

# From a number of samples, and a seed, to as many random samples of the task.
DrawSamples = Callable[[int, int], Samples]
Omega = Iterable[tuple[str, Tensor]]  # by parameter name


def _check_eps(eps: Any) -> float:
    if not check_number("eps", eps):
        raise ValueError(f"eps must be above 0, got {eps!r}")
    return float(eps)


@dataclass
class Method(ABC):
    """How running statistics become Ω. A method has arguments, and no state."""

    kind: ClassVar[str]  # names the format of the state
    lambda_name: ClassVar[str]  # what users call λ
    fields: ClassVar[tuple[str, ...]]  # the statistics that it needs

    strength: float | str  # λ, or "auto"

    def __post_init__(self) -> None:
        if not self.is_automatic:
            self.strength = check_number(self.lambda_name, self.strength)

    @property
    def is_automatic(self) -> bool:
        """Whether λ is chosen for each task."""
        return isinstance(self.strength, str) and self.strength == "auto"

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
    def omega(self, statistics: RunningStatistics) -> Omega:
        """Ω at the end of a task."""

    def use_samples(  # noqa: B027
        self, statistics: RunningStatistics, draw: DrawSamples, seed: int
    ) -> None:
        """Update the statistics from samples of the task that ends."""


@dataclass
class EWCPlusPlusMethod(Method):
    """Ω = F / max F."""

    kind: ClassVar[str] = "EWCPlusPlusPlugin"
    lambda_name: ClassVar[str] = "ewc_lambda"
    fields: ClassVar[tuple[str, ...]] = FISHER

    alpha: float
    delta_t: int
    fisher: str
    fisher_samples: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.alpha = check_number("ewc_alpha", self.alpha, high=1)
        self.delta_t = check_count("delta_t", self.delta_t, low=1)
        check_choice("fisher", self.fisher, ("online", "empirical", "exact"))
        self.fisher_samples = check_count("fisher_samples", self.fisher_samples, low=1)

    @property
    def needs_samples(self) -> bool:
        return self.fisher != "online"

    def ends_window(self, steps: int) -> bool:
        return steps >= self.delta_t

    def use_window(self, statistics: RunningStatistics) -> None:
        statistics.note_used()
        statistics.update_fisher(self.alpha)

    def use_samples(
        self, statistics: RunningStatistics, draw: DrawSamples, seed: int
    ) -> None:
        if self.needs_samples:
            samples = draw(self.fisher_samples, seed)
            fisher = diagonal_fisher(samples, exact=self.fisher == "exact")
            statistics.buffers.assign("fisher", fisher)

    def omega(self, statistics: RunningStatistics) -> Omega:
        return statistics.normalised_sum("fisher").items()


@dataclass
class RWalkMethod(EWCPlusPlusMethod):
    """Ω = F / max F + S / max S, the weight of (θ − θ*)² in eq. 8."""

    kind: ClassVar[str] = "RWalkPlugin"
    fields: ClassVar[tuple[str, ...]] = FISHER + PATH

    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.eps = _check_eps(self.eps)

    def use_window(self, statistics: RunningStatistics) -> None:
        # S ← ½(S + s) is done as the task runs, which saves a buffer for s.
        statistics.scale("score", statistics.note_used(), 0.5)
        statistics.update_fisher(self.alpha)
        statistics.add_riemannian_score(self.eps, 0.5 if statistics.tasks else 1.0)

    def omega(self, statistics: RunningStatistics) -> Omega:
        return statistics.normalised_sum("fisher", "score").items()


@dataclass
class PathIntegralMethod(Method):
    """Ω is the sum of each task's path integral (Zenke et al., 2017)."""

    kind: ClassVar[str] = "PathIntegralPlugin"
    lambda_name: ClassVar[str] = "si_lambda"
    fields: ClassVar[tuple[str, ...]] = PATH

    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.eps = _check_eps(self.eps)

    def ends_window(self, steps: int) -> bool:
        return False  # the window is the whole task

    def use_window(self, statistics: RunningStatistics) -> None:
        statistics.add_euclidean_score(self.eps)

    def omega(self, statistics: RunningStatistics) -> Omega:
        return statistics.buffers.views["score"].items()


METHODS: dict[str, Callable[..., Method]] = {
    method.kind: method
    for method in (EWCPlusPlusMethod, RWalkMethod, PathIntegralMethod)
}
