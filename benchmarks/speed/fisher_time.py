"""The per-sample Fisher of 500 samples on the MLP, against a loop over the samples."""

import statistics

import torch

from benchmarks.speed.timing import naive, parser, random_stream, save, seconds
from rwalk_avalanche.bench.paper.models import build_model
from rwalk_avalanche.curvature.diagonal import diagonal_fisher
from rwalk_avalanche.plugins.strategy_samples import samples_of_task


def ours(strategy, exact):
    diagonal_fisher(samples_of_task(strategy, 500, seed=0), exact=exact)


def loop(strategy, exact):
    params = list(strategy.model.parameters())
    sums = [torch.zeros_like(p) for p in params]
    for x, y, _ in strategy.adapted_dataset:
        log_p = strategy.model(x[None])[0].log_softmax(0)
        for label in range(10) if exact else [y]:
            grads = torch.autograd.grad(log_p[label], params, retain_graph=True)
            weight = log_p[label].exp().item() if exact else 1
            torch._foreach_addcmul_(sums, grads, grads, weight)


args = parser(__doc__).parse_args()
strategy = naive(build_model("mlp", (1, 28, 28), 10))
strategy.experience = random_stream((1, 28, 28), 1, 50, classes_per_task=10)[0]
strategy.adapted_dataset = strategy.experience.dataset
figures = {}
for kind, exact in {"empirical": False, "exact": True}.items():
    rounds = [
        (
            seconds(ours, strategy, exact),
            seconds(loop, strategy, exact),
        )
        for _ in range(3)
    ]
    quick, slow = map(statistics.median, zip(*rounds))
    figures[kind] = {"ours_s": quick, "loop_s": slow, "speed_up": slow / quick}
save(args.out, "fisher_time", figures)
