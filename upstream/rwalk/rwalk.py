from __future__ import annotations

import torch
from avalanche.training.plugins.strategy_plugin import SupervisedPlugin
from avalanche.training.utils import ParamData


def _value(store: dict[str, ParamData], name: str, like: torch.Tensor) -> torch.Tensor:
    """The stored tensor of a parameter, with zeros wherever the parameter is new."""
    old = store[name].data if name in store else None
    if old is None or old.shape != like.shape or old.device != like.device:
        new = torch.zeros_like(like, requires_grad=False)
        has_grown = old is not None and old.ndim == new.ndim
        if has_grown and all(a <= b for a, b in zip(old.shape, new.shape)):
            new[tuple(map(slice, old.shape))] = old
        store[name] = ParamData(name, init_tensor=new, device=new.device)
    return store[name].data


def _largest(store: dict[str, ParamData]) -> float:
    """The maximum over the whole model, or 1 in place of 0, to divide by."""
    values = (float(entry.data.max()) for entry in store.values() if entry.data.numel())
    return max(values, default=0.0) or 1.0


class RWalkPlugin(SupervisedPlugin):
    """Riemannian Walk (Chaudhry et al., 2018, https://arxiv.org/abs/1801.10112).

    With g the gradient of a step's loss, and d what the step changed, each window of
    `delta_t` steps ends with::

        F = alpha * mean(g^2) + (1 - alpha) * F                      (eq. 6)
        s = s + max(0, sum(-g * d) / (F * sum(d)^2 / 2 + eps))       (eq. 7)

    and each experience with::

        S = (S + s) / 2, or s the first time
        omega = F / max(F) + S / max(S)

    Later experiences add `ewc_lambda * sum(omega * (theta - theta_old)^2)` to the loss
    (eq. 8). The plugin reads g from the step's own backward pass, and then adds the
    penalty's gradient. It does not use task labels.

    .. note::
        List this plugin before any that clips or rewrites gradients. Under a
        `GradScaler`, unscale them in the strategy's `backward`.

    .. note::
        With a single head and new classes, use it together with replay.
    """

    def __init__(
        self,
        ewc_lambda: float = 0.1,
        ewc_alpha: float = 0.9,
        delta_t: int = 10,
        eps: float = 1e-3,
    ):
        """
        :param ewc_lambda: the weight of the penalty in the loss.
        :param ewc_alpha: the weight of the latest window in the Fisher, in [0, 1].
        :param delta_t: the steps in a window. Windows start with each experience,
            and a shorter last one counts too.
        :param eps: keeps the score finite where a weight has hardly moved.
        """
        super().__init__()
        if not 0 <= ewc_alpha <= 1:
            raise ValueError(f"ewc_alpha must be in [0, 1], got {ewc_alpha}")
        if delta_t < 1 or eps <= 0:
            raise ValueError("delta_t must be at least 1, and eps above 0")
        self.ewc_lambda = ewc_lambda
        self.ewc_alpha = ewc_alpha
        self.delta_t = delta_t
        self.eps = eps

        # As of the last experience: theta_old, omega and S.
        self.exp_params: dict[str, ParamData] = {}
        self.exp_penalties: dict[str, ParamData] = {}
        self.exp_scores: dict[str, ParamData] = {}
        self.iter_importance: dict[str, ParamData] = {}  # F
        self._scores_have_another_scale = False
        self._begin_experience()

    def _begin_experience(self):
        self._scores: dict[str, ParamData] = {}  # s
        self._used: set[str] = set()  # the parameters that the loss has reached
        self._step: dict[str, torch.Tensor] = {}  # g
        self._weights: dict[str, torch.Tensor] = {}  # just before the step
        self._has_trained = False
        self._begin_window()

    def _begin_window(self):
        self._squares: dict[str, ParamData] = {}  # sum(g^2)
        self._descent: dict[str, ParamData] = {}  # sum(-g * d)
        self._movement: dict[str, ParamData] = {}  # sum(d)
        self._window_steps = 0

    def __setstate__(self, state):
        """Checkpoints of the plugin that had a second pass keep their penalty."""
        if "eps" in state:
            vars(self).update(state)
            return
        self.__init__(state["ewc_lambda"], state["ewc_alpha"], state["delta_t"])
        for name in "exp_params", "exp_penalties", "exp_scores", "iter_importance":
            setattr(self, name, state[name] or {})
        self._scores_have_another_scale = bool(self.exp_scores)

    @staticmethod
    def _trained(strategy):
        """The parameters that the optimizer has, by name."""
        groups = strategy.optimizer.param_groups
        known = {id(param) for group in groups for param in group["params"]}
        named = strategy.model.named_parameters()
        return {n: p for n, p in named if p.requires_grad and id(p) in known}

    @torch.no_grad()
    def after_backward(self, strategy, *args, **kwargs):
        """Read g, and then add the penalty to the gradients and to the loss."""
        self._step, penalty = {}, 0.0
        for name, param in self._trained(strategy).items():
            if param.grad is not None:
                self._step[name] = param.grad.to_dense().clone()
            if name not in self.exp_penalties or not self.ewc_lambda:
                continue
            distance = param - _value(self.exp_params, name, param)
            pull = self.ewc_lambda * _value(self.exp_penalties, name, param) * distance
            penalty = penalty + (pull * distance).sum()
            if param.grad is None:
                # An old head that has not moved stays out of the optimizer's step.
                param.grad = 2 * pull if pull.any() else None
            elif param.grad.is_sparse:
                param.grad = (2 * pull + param.grad).to_sparse(param.grad.sparse_dim())
            else:
                param.grad.add_(pull, alpha=2)
        with torch.enable_grad():
            strategy.loss = strategy.loss + penalty

    def before_update(self, strategy, *args, **kwargs):
        trained = self._trained(strategy)
        self._weights = {name: p.detach().clone() for name, p in trained.items()}

    @torch.no_grad()
    def after_update(self, strategy, *args, **kwargs):
        """Add the step to the window's sums."""
        for name, param in self._trained(strategy).items():
            change = param - self._weights[name]
            _value(self._movement, name, param).add_(change)
            if name in self._step:
                g = self._step[name]
                _value(self._squares, name, param).addcmul_(g, g)
                _value(self._descent, name, param).addcmul_(g, change, value=-1)
        self._step, self._weights, self._has_trained = {}, {}, True
        self._window_steps += 1
        if self._window_steps >= self.delta_t:
            self._end_window(strategy)

    def _end_window(self, strategy):
        """Eq. 6 and 7. A parameter that the experience has not used keeps its F."""
        self._used.update(n for n, entry in self._squares.items() if entry.data.any())
        for name, param in strategy.model.named_parameters():
            if name not in self._used or not self._window_steps:
                continue
            squares, descent, movement = (
                _value(sums, name, param)
                for sums in (self._squares, self._descent, self._movement)
            )
            fisher = _value(self.iter_importance, name, param)
            fisher.lerp_(squares / self._window_steps, self.ewc_alpha)
            divergence = fisher * movement.square() / 2
            ratio = descent / (divergence + self.eps)
            _value(self._scores, name, param).add_(ratio.clamp(min=0))
        self._begin_window()

    @torch.no_grad()
    def after_training_exp(self, strategy, *args, **kwargs):
        """Set omega and theta_old. An experience without a step changes nothing."""
        if not self._has_trained:
            return
        self._end_window(strategy)
        if self._scores_have_another_scale:
            factor = _largest(self._scores) / _largest(self.exp_scores)
            for entry in self.exp_scores.values():
                entry.data = entry.data.clamp(min=0) * factor
            self._scores_have_another_scale = False

        params = dict(strategy.model.named_parameters())
        share = 0.5 if self.exp_params else 1.0
        for name, score in self._scores.items():
            _value(self.exp_scores, name, params[name]).lerp_(score.data, share)
        most_fisher, most_score = map(_largest, (self.iter_importance, self.exp_scores))
        for name in params.keys() & self.iter_importance.keys():
            param = params[name]
            omega = _value(self.iter_importance, name, param) / most_fisher
            omega += _value(self.exp_scores, name, param) / most_score
            _value(self.exp_penalties, name, param).copy_(omega)
            _value(self.exp_params, name, param).copy_(param)
        self._begin_experience()


__all__ = ["RWalkPlugin"]
