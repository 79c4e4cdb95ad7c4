"""What the rank of the Kronecker factors costs in accuracy, on validation data.

The paper's MLP learns ten permuted MNIST tasks of 500 steps, at the default λ.
"""

from statistics import fmean

import torch

from benchmarks.mnist import accuracy, mlp, naive, permuted, tensors
from benchmarks.runs import Lines, parse
from rwalk_avalanche import InMemoryPlugin, RWalkPlugin
from rwalk_avalanche.curvature import factors

args = parse(__doc__, seeds=None)
lines = Lines(args.out / "ranks.csv", ["output_rank", "input_rank"], ["accuracy"])


def train(output_rank, input_rank):
    # There is no option for these.
    factors._OUTPUT_RANK, factors._INPUT_RANK = output_rank, input_rank
    torch.manual_seed(100)
    model, tests = mlp(), []
    plugins = [RWalkPlugin(fisher="kronecker"), InMemoryPlugin(steps=500)]
    strategy = naive(model, plugins)
    for experience, test in permuted(*tensors(args, validation=True), 10, seed=100):
        strategy.train(experience, reset_optimizer_state=True)
        tests.append(test)
    return [100 * fmean(accuracy(model.eval(), *test) for test in tests)]


torch.set_num_threads(1)
for ranks in (4, 8), (16, 32), (128, 128):
    print(ranks, lines.result(train, *ranks))
