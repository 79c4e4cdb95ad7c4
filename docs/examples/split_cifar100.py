"""RWalk with 25 exemplars a class on Avalanche's Split CIFAR-100, single-head."""

import argparse

import torch
from avalanche.benchmarks import SplitCIFAR100
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, LRSchedulerPlugin
from torch import nn
from torchvision import transforms

import rwalk_avalanche as rw


def block(inputs, outputs):
    return [
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Dropout(0.5),
    ]


def make_strategy(steps):
    layers = [*block(3, 32), *block(32, 64), nn.Flatten(), nn.Linear(4096, 100)]
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    optimizer = rw.ConvSOAP(model.parameters(), lr=0.002)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    return Naive(
        model=model,
        optimizer=optimizer,
        train_mb_size=64,
        eval_mb_size=256,
        plugins=[
            rw.RWalkPlugin(1, delta_t=50),
            rw.ExemplarReplayPlugin(25, repeats=1),
            rw.LossMaskPlugin("single"),
            rw.InMemoryPlugin(augment=rw.random_shift_flip, steps=steps),
            LRSchedulerPlugin(cosine, step_granularity="iteration"),
        ],
        evaluator=EvaluationPlugin(rw.rwalk_metrics(head="single")),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", help="where CIFAR-100 is, or is downloaded to")
    parser.add_argument("--steps", type=int, default=2000, help="for each task")
    args = parser.parse_args()
    # Avalanche's default would crop at random, and the plugin does the augmenting.
    standardise = transforms.Normalize(
        [0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762]
    )
    transform = transforms.Compose([transforms.ToTensor(), standardise])
    benchmark = SplitCIFAR100(
        10,
        shuffle=False,
        train_transform=transform,
        eval_transform=transform,
        dataset_root=args.data_root,
    )
    strategy = make_strategy(args.steps)
    for k, experience in enumerate(benchmark.train_stream, 1):
        strategy.train(experience, reset_optimizer_state=True)
        results = strategy.eval(benchmark.test_stream[:k])
        print(k, results["AverageAccuracy/eval_phase/test_stream"])
