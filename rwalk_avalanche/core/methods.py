"""RWalk, EWC++ and the path integral: their arguments, and what Ω is in each."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .checks import check_choice, check_count, check_number
from .equations import FISHER, PATH
from .regulariser import PerSampleFisher, Regulariser


def _check_eps(eps: Any) -> float:
    if not check_number("eps", eps):
        raise ValueError(f"eps must be above 0, got {eps!r}")
    return float(eps)


class EWCPlusPlusMethod(Regulariser):
    """Ω = F / max F."""

    _kind = "EWCPlusPlusPlugin"
    _fields: tuple[str, ...] = FISHER
    _terms: tuple[str, ...] = ("fisher",)  # of Ω, each divided by its maximum
    _lambda_name = "ewc_lambda"

    def __init__(
        self,
        ewc_lambda: float | str = 0.1,
        ewc_alpha: float = 0.9,
        delta_t: int = 10,
        *,
        fisher: str = "online",
        fisher_samples: int = 500,
    ) -> None:
        super().__init__()
        self.ewc_lambda = self._check_lambda(ewc_lambda)
        self.ewc_alpha = check_number("ewc_alpha", ewc_alpha, high=1)
        self.delta_t = check_count("delta_t", delta_t, low=1)
        kinds = ("online", "empirical", "exact")
        self._fisher_kind = check_choice("fisher", fisher, kinds)
        self._fisher_samples = check_count("fisher_samples", fisher_samples, low=1)
        self._reset()

    @property
    def fisher(self) -> dict[str, Tensor]:
        """A copy of F by parameter name."""
        return self._state.buffers.export("fisher")

    def _window_is_full(self) -> bool:
        return self._state.window_steps >= self.delta_t

    def _use_window(self) -> None:
        self._state.update_fisher(self.ewc_alpha)

    def _omega(self, per_sample_fisher: PerSampleFisher | None) -> Tensor:
        if self._fisher_kind != "online" and per_sample_fisher is not None:
            values = per_sample_fisher(
                self._fisher_kind == "exact", self._fisher_samples
            )
            self._state.buffers.assign("fisher", values)
        return self._state.normalised_sum(*self._terms)


class RWalkMethod(EWCPlusPlusMethod):
    """Ω = F / max F + S / max S, the weight of (θ − θ*)² in eq. 8."""

    _kind = "RWalkPlugin"
    _fields = FISHER + PATH
    _terms = ("fisher", "score")

    def __init__(
        self,
        ewc_lambda: float | str = 0.1,
        ewc_alpha: float = 0.9,
        delta_t: int = 10,
        *,
        eps: float = 1e-3,
        fisher: str = "online",
        fisher_samples: int = 500,
    ) -> None:
        super().__init__(
            ewc_lambda, ewc_alpha, delta_t, fisher=fisher, fisher_samples=fisher_samples
        )
        self.eps = _check_eps(eps)

    @property
    def score(self) -> dict[str, Tensor]:
        """A copy of S by parameter name. Within a task, it has the s so far."""
        return self._state.buffers.export("score")

    # S ← ½(S + s) is done as the task runs, which saves a buffer for s.

    def _on_first_use(self, names: set[str]) -> None:
        self._state.scale("score", names, 0.5)

    def _use_window(self) -> None:
        super()._use_window()
        state = self._state
        share = 0.5 if state.tasks else 1.0
        state.buffers["score"].add_(state.riemannian_score(self.eps), alpha=share)


class PathIntegralMethod(Regulariser):
    """Ω is the sum of each task's path integral (Zenke et al., 2017)."""

    _kind = "PathIntegralPlugin"
    _fields = PATH
    _lambda_name = "si_lambda"

    def __init__(self, si_lambda: float | str = 0.1, *, eps: float = 1e-3) -> None:
        super().__init__()
        self.si_lambda = self._check_lambda(si_lambda)
        self.eps = _check_eps(eps)
        self._reset()

    @property
    def score(self) -> dict[str, Tensor]:
        """A copy of the summed path integrals by parameter name."""
        return self._state.buffers.export("score")

    def _window_is_full(self) -> bool:
        return False  # the window is the whole task

    def _use_window(self) -> None:
        self._state.buffers["score"].add_(self._state.euclidean_score(self.eps))

    def _omega(self, per_sample_fisher: PerSampleFisher | None) -> Tensor:
        return self._state.buffers["score"]
