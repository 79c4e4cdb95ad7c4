"""RWalk with exemplars on Split MNIST, single-head, with the default arguments."""

import argparse

import torch
from avalanche.benchmarks import SplitMNIST
from avalanche.logging import TextLogger
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from rwalk_avalanche import ExemplarReplayPlugin, RWalkPlugin, rwalk_metrics


def main(args):
    benchmark = SplitMNIST(5, shuffle=False, dataset_root=args.data_root)
    torch.manual_seed(args.seed)
    model = SimpleMLP(hidden_size=256, hidden_layers=2, drop_rate=0)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        train_mb_size=64,
        train_epochs=args.epochs,
        plugins=[RWalkPlugin(), ExemplarReplayPlugin(10)],
        evaluator=EvaluationPlugin(rwalk_metrics(head="single"), loggers=TextLogger()),
    )
    for k, experience in enumerate(benchmark.train_stream, 1):
        strategy.train(experience)
        results = strategy.eval(benchmark.test_stream[:k])
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", help="where MNIST is, or is downloaded to")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
