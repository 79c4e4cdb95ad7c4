"""RWalk, EWC++ and the path integral, as Avalanche plugins."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .checks import check_choice, check_count, check_number
from .fisher import per_sample_fisher
from .importance import FISHER, PATH
from .regulariser import Regulariser


def _check_eps(eps: Any) -> float:
    if not check_number("eps", eps):
        raise ValueError(f"eps must be above 0, got {eps!r}")
    return float(eps)


class _FisherRegulariser(Regulariser):
    """What RWalk and EWC++ share: the arguments, the windows and F."""

    _lambda_name = "ewc_lambda"
    _terms: tuple[str, ...]  # of Ω, each divided by its maximum

    def __init__(
        self,
        ewc_lambda: float = 0.1,
        ewc_alpha: float = 0.9,
        delta_t: int = 10,
        *,
        fisher: str = "online",
        fisher_samples: int = 500,
    ) -> None:
        super().__init__()
        self.ewc_lambda = check_number("ewc_lambda", ewc_lambda)
        self.ewc_alpha = check_number("ewc_alpha", ewc_alpha, high=1)
        self.delta_t = check_count("delta_t", delta_t, low=1)
        kinds = ("online", "empirical", "exact")
        self._fisher_kind = check_choice("fisher", fisher, kinds)
        self._fisher_samples = check_count("fisher_samples", fisher_samples, low=1)

    @property
    def fisher(self) -> dict[str, Tensor]:
        """A copy of F by parameter name."""
        return self._state.buffers.export("fisher")

    def _window_is_full(self) -> bool:
        return self._state.window_steps >= self.delta_t

    def _use_window(self) -> None:
        self._state.update_fisher(self.ewc_alpha)

    def _omega(self, strategy: Any) -> Tensor:
        buffers = self._state.buffers
        if self._fisher_kind != "online" and strategy is not None:
            exact, seed = self._fisher_kind == "exact", self._state.tasks
            values = per_sample_fisher(strategy, exact, self._fisher_samples, seed)
            if values:
                buffers["fisher"].zero_()
                buffers.assign("fisher", values)
        return self._state.normalised_sum(*self._terms)


class EWCPlusPlusPlugin(_FisherRegulariser):
    """EWC++ (Chaudhry et al., 2018): RWalk without the score, Ω = F / max F.

    The arguments are those of :class:`RWalkPlugin`, without ``eps``.

    Example::

        plugin = EWCPlusPlusPlugin(ewc_lambda=100)
        strategy = make_strategy(plugins=[plugin])
        strategy.train(benchmark.train_stream)
        assert max(omega.max() for omega in plugin.importance.values()) == 1
    """

    _kind = "EWCPlusPlusPlugin"
    _fields = FISHER
    _terms = ("fisher",)


class RWalkPlugin(_FisherRegulariser):
    """Riemannian Walk (Chaudhry et al., 2018, https://arxiv.org/abs/1801.10112).

    After each window of ``delta_t`` steps::

        F ← α·mean(g²) + (1 − α)·F
        s ← s + max(0, Σ(−g·Δθ) / (½·F·(ΣΔθ)² + ε))

    After each experience::

        S ← ½(S + s), or s the first time;   s ← 0;   θ* ← θ
        Ω ← F / max F + S / max S

    From then on the loss is L + λ Σ Ω (θ − θ*)². It takes no extra pass.

    :param ewc_lambda: λ, the weight of the penalty.
    :param ewc_alpha: α, the weight of the latest window in F.
    :param delta_t: the number of steps in a window.
    :param eps: ε.
    :param fisher: ``"online"`` is the F above. With ``"empirical"`` (true labels) or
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

    _kind = "RWalkPlugin"
    _fields = FISHER + PATH
    _terms = ("fisher", "score")

    def __init__(
        self,
        ewc_lambda: float = 0.1,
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

    def _start_task(self) -> None:
        self._state.buffers["score"].mul_(0.5)

    def _use_window(self) -> None:
        super()._use_window()
        state = self._state
        share = 0.5 if state.tasks else 1.0
        state.buffers["score"].add_(state.riemannian_score(self.eps), alpha=share)


class PathIntegralPlugin(Regulariser):
    """The path integral (Zenke et al., 2017), the PI of the RWalk paper.

    After each experience, with sums over all of its steps::

        Ω ← Ω + max(0, Σ(−g·Δθ) / ((ΣΔθ)² + ε));   θ* ← θ

    :param si_lambda: λ, the weight of the penalty. Ω is not normalised here.
    :param eps: ε.

    Example::

        plugin = PathIntegralPlugin(si_lambda=0.1)
        strategy = make_strategy(plugins=[plugin])
        strategy.train(benchmark.train_stream)
        print(plugin.penalty())
    """

    _kind = "PathIntegralPlugin"
    _fields = PATH
    _lambda_name = "si_lambda"

    def __init__(self, si_lambda: float = 0.1, *, eps: float = 1e-3) -> None:
        super().__init__()
        self.si_lambda = check_number("si_lambda", si_lambda)
        self.eps = _check_eps(eps)

    @property
    def score(self) -> dict[str, Tensor]:
        """A copy of the summed path integrals by parameter name. It equals Ω."""
        return self._state.buffers.export("score")

    def _window_is_full(self) -> bool:
        return False  # the window is the whole experience

    def _use_window(self) -> None:
        self._state.buffers["score"].add_(self._state.euclidean_score(self.eps))

    def _omega(self, strategy: Any) -> Tensor:
        return self._state.buffers["score"]
