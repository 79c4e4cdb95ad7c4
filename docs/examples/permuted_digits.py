import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from rwalk_avalanche import InMemoryPlugin, RWalkPlugin, compare

# Five tasks. Each has all ten digits, with their pixels in an order of its own.
x, y = map(torch.tensor, load_digits(return_X_y=True))
torch.manual_seed(0)
views = [x[:, torch.randperm(64)].float() / 16 for _ in range(5)]
train, test = ([TensorDataset(v[i::2], y[i::2]) for v in views] for i in (0, 1))
options = dict(one_dataset_per_exp=True, class_ids_from_zero_in_each_exp=True)
benchmark = nc_benchmark(train, test, 5, task_labels=False, shuffle=False, **options)


def make(*plugins):
    model = SimpleMLP(input_size=64, hidden_size=100, drop_rate=0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sizes = dict(train_mb_size=64, train_epochs=10, eval_mb_size=1000)
    plugins = [*plugins, InMemoryPlugin()]
    return Naive(model=model, optimizer=optimizer, plugins=plugins, **sizes)


methods = {
    "Fine-tuning": make,
    "RWalk": lambda: make(RWalkPlugin()),
    "RWalk-K": lambda: make(RWalkPlugin(fisher="kronecker")),
}
results = compare(methods, benchmark, reference=make, progress=False)
print(results)
