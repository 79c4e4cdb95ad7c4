"""Choosing 10 of 6,000 MNIST images: mean of features against Avalanche's herding.

Both include the feature pass. The images come from a tensor, and from SplitMNIST, where
loading one image at a time is most of our cost.
"""

import statistics

import torch
from avalanche.benchmarks import SplitMNIST
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.storage_policy import HerdingSelectionStrategy
from common import naive, parser, save, seconds
from torch.utils.data import TensorDataset

from rwalk_avalanche import MeanOfFeaturesSelectionStrategy
from rwalk_avalanche.bench.models import build_model


def first_ten(rule, strategy, data):
    return rule.make_sorted_indices(strategy, data)[:10]


args = parser(__doc__).parse_args()
ones = SplitMNIST(10, shuffle=False, dataset_root=args.data_root).train_stream[1]
images = ones.dataset.subset(range(6000))
tensors = TensorDataset(torch.stack([x for x, *_ in images]), torch.ones(6000))
figures = {}
for source, data in {
    "tensor": AvalancheDataset([tensors]),
    "SplitMNIST": images,
}.items():
    strategy = naive(build_model("mlp", (1, 28, 28), 10))
    rule = MeanOfFeaturesSelectionStrategy()
    ours = statistics.median(seconds(first_ten, rule, strategy, data) for _ in range(5))
    rule = HerdingSelectionStrategy(strategy.model, "features")
    stock = seconds(first_ten, rule, strategy, data)
    figures[source] = {"ours_s": ours, "herding_s": stock, "speed_up": stock / ours}
save(args.out, "selection_time", figures)
