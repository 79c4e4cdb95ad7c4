"""RWalk with exemplars and a growing head, on several processes.

torchrun --standalone --nproc-per-node 2 docs/examples/distributed.py
"""

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.distributed import DistributedHelper
from avalanche.logging import TextLogger
from avalanche.models import IncrementalClassifier
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from rwalk_avalanche import ExemplarReplayPlugin, RWalkPlugin, rwalk_metrics


class DistributedNaive(Naive):
    """Naive never wraps its model, and a head that has grown must be wrapped again."""

    def model_adaptation(self, model=None):
        bare = DistributedHelper.unwrap_model(self.model if model is None else model)
        return DistributedHelper.wrap_model(super().model_adaptation(bare))


def main():
    DistributedHelper.init_distributed(random_seed=0)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    halves = (TensorDataset(x[i::2].float() / 16, y[i::2]) for i in (0, 1))
    benchmark = nc_benchmark(*halves, 5, task_labels=False, shuffle=False)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), IncrementalClassifier(128))
    loggers = [TextLogger()] if DistributedHelper.is_main_process else []
    strategy = DistributedNaive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=3e-3),
        train_mb_size=32 // DistributedHelper.world_size,
        train_epochs=10,
        device=DistributedHelper.make_device(),
        plugins=[RWalkPlugin(0.01), ExemplarReplayPlugin(10)],
        evaluator=EvaluationPlugin(rwalk_metrics(), loggers=loggers),
    )
    for k, experience in enumerate(benchmark.train_stream, 1):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[:k])


if __name__ == "__main__":
    main()
    if DistributedHelper.is_distributed:
        torch.distributed.destroy_process_group()
