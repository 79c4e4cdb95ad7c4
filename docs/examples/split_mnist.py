"""RWalk with 10 exemplars a class on Avalanche's Split MNIST, single-head."""

import argparse

import torch
from avalanche.benchmarks import SplitMNIST
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, LRSchedulerPlugin

import rwalk_avalanche as rw


def train(benchmark, seed, plugins=None, rate=0.001, strength=0.1):
    torch.manual_seed(seed)
    model = SimpleMLP(hidden_size=256, hidden_layers=2, drop_rate=0)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    plugins = plugins or [
        rw.RWalkPlugin(strength),
        rw.ExemplarReplayPlugin(10),
        rw.InMemoryPlugin(augment=rw.random_warp),
    ]
    strategy = Naive(
        model=model,
        optimizer=optimizer,
        train_mb_size=64,
        train_epochs=5,
        eval_mb_size=512,
        plugins=[*plugins, LRSchedulerPlugin(cosine)],
        evaluator=EvaluationPlugin(rw.rwalk_metrics(head="single")),
    )
    for k, experience in enumerate(benchmark.train_stream, 1):
        strategy.train(experience, reset_optimizer_state=True)
        results = strategy.eval(benchmark.test_stream[:k])
    return results["AverageAccuracy/eval_phase/test_stream"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", help="where MNIST is, or is downloaded to")
    benchmark = SplitMNIST(5, shuffle=False, dataset_root=parser.parse_args().data_root)
    print([train(benchmark, seed) for seed in range(5)])
