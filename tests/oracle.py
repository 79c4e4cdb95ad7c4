"""The equations, written as slowly and plainly as possible, apart from the product."""

from collections import defaultdict

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import MultiTaskModule


def padded(value, like):
    result = torch.zeros_like(like, dtype=torch.float64)
    if value is not None:
        result[tuple(map(slice, value.shape))] = value
    return result


class Oracle(SupervisedPlugin):
    """Keeps every step, and lets autograd differentiate the penalty. List it last."""

    def __init__(self, kind, strength, alpha=0.9, delta_t=10, eps=1e-3):
        super().__init__()
        self.kind, self.strength, self.alpha, self.eps = kind, strength, alpha, eps
        self.delta_t = 10**9 if kind == "pi" else delta_t
        self.F, self.S, self.s, self.omega, self.anchor = {}, {}, {}, {}, {}
        self.window, self.steps, self.tasks = [], 0, 0
        self.penalties, self.used, self.objects = [], set(), {}

    def before_training_exp(self, strategy, **kwargs):
        """Forget a weight that is a new object, unless it has the old rows."""
        for name, p in strategy.model.named_parameters():
            old = self.anchor.get(name)
            is_other_object = self.objects.setdefault(name, p) is not p
            if is_other_object and old is not None and not p[: len(old)].equal(old):
                for state in self.F, self.S, self.omega, self.anchor:
                    state[name] = torch.zeros_like(p)
            self.objects[name] = p

    def before_backward(self, strategy, **kwargs):
        params = {n: p for n, p in strategy.model.named_parameters() if p.requires_grad}
        grads = torch.autograd.grad(
            strategy.loss, list(params.values()), retain_graph=True, allow_unused=True
        )
        self.g = {n: g.to_dense() for n, g in zip(params, grads) if g is not None}
        self.used |= set(self.g)
        penalty = torch.zeros((), dtype=torch.float64)
        for name, p in strategy.model.named_parameters():
            if name in self.omega:
                distance = p - padded(self.anchor[name], p)
                term = (padded(self.omega[name], p) * distance**2).sum()
                if name in self.used or term > 0:  # else it keeps no gradient
                    penalty = penalty + self.strength * term
        self.penalties.append(penalty.item())
        strategy.loss = strategy.loss + penalty

    def before_update(self, strategy, **kwargs):
        self.old = {n: p.detach().clone() for n, p in strategy.model.named_parameters()}

    def after_update(self, strategy, **kwargs):
        finite = all(g.isfinite().all() for g in self.g.values())
        step = {}
        for name, p in strategy.model.named_parameters():
            g = padded(self.g.get(name) if finite else None, p)
            step[name] = g, p.detach().double() - self.old[name].double()
        self.window.append((finite, step))
        self.steps += 1
        if len(self.window) == self.delta_t:
            self.end_window()

    def end_window(self):
        finite = sum(ok for ok, _ in self.window)
        steps = defaultdict(list)
        for _, step in self.window:
            for name, pair in step.items():
                steps[name].append(pair)
        for name, pairs in steps.items():
            like = pairs[-1][0]
            pairs = [(padded(g, like), padded(d, like)) for g, d in pairs]
            F = padded(self.F.get(name), like)
            if finite and name in self.used:
                mean = sum(g**2 for g, _ in pairs) / finite
                F = self.alpha * mean + (1 - self.alpha) * F
            self.F[name] = F
            descent = sum(-g * d for g, d in pairs)
            moved = sum(d for _, d in pairs)
            distance = moved**2 if self.kind == "pi" else 0.5 * F * moved**2
            score = (descent / (distance + self.eps)).clamp(min=0)
            self.s[name] = padded(self.s.get(name), like) + score
        self.window = []

    def after_training_exp(self, strategy, **kwargs):
        if not self.steps:
            return
        self.end_window()
        for name, s in self.s.items():
            S = padded(self.S.get(name), s)
            if self.kind == "pi" or name not in self.used:
                self.S[name] = S + s
            else:
                self.S[name] = (S + s) / 2 if self.tasks else s
        top_F, top_S = (max(v.max() for v in d.values()) for d in (self.F, self.S))
        for name in self.S:
            fisher = self.F[name] / top_F if top_F else 0 * self.F[name]
            score = self.S[name] / top_S if top_S else 0 * self.S[name]
            kinds = {"rwalk": fisher + score, "ewc": fisher, "pi": self.S[name]}
            self.omega[name] = kinds[self.kind]
        for name, p in strategy.model.named_parameters():
            self.anchor[name] = p.detach().clone()
        self.s, self.steps, self.used = {}, 0, set()
        self.tasks += 1


def fisher_by_loop(model, logits_of, samples, exact):
    """One backward pass for each sample and class."""
    totals = {n: torch.zeros_like(p) for n, p in model.named_parameters()}
    for sample in samples:
        log_p = logits_of(sample).log_softmax(0)
        for label in range(len(log_p)) if exact else [sample[1]]:
            share = log_p[label].exp().item() if exact else 1
            if share:
                model.zero_grad()
                log_p[label].backward(retain_graph=True)
                for name, p in model.named_parameters():
                    if p.grad is not None:
                        totals[name] += share * p.grad.to_dense() ** 2
    return {name: total / len(samples) for name, total in totals.items()}


def herding_by_brute_force(features, count):
    unit = [f / f.norm() if f.any() else f for f in features.double()]
    mean, picks = sum(unit) / len(unit), []

    def miss(candidate):
        chosen = [*picks, candidate]
        return (sum(unit[i] for i in chosen) / len(chosen) - mean).norm().item()

    while len(picks) < count:
        picks.append(min((i for i in range(len(unit)) if i not in picks), key=miss))
    return picks


@torch.no_grad()
def by_hand(model, experience, classes=range(6)):
    classes, right = list(classes), 0
    for x, y, t in experience.dataset:
        logits = (
            model(x[None], t) if isinstance(model, MultiTaskModule) else model(x[None])
        )
        right += classes[logits[0, classes].argmax()] == y
    return int(right) / len(experience.dataset)
