"""A deployed CNN learns new classes, in another process and without Avalanche.

python next_month.py first     # digits 0 to 4; writes deployed.pt
python next_month.py second    # digits 5 to 9, with no data of the first five
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST

from rwalk_avalanche import AccuracyMatrix, ExemplarMemory, RWalk

TASKS, EPOCHS = [range(5), range(5, 10)], 2


def network(classes):
    layers = []
    for inputs, outputs in (1, 16), (16, 32):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
        layers += [nn.MaxPool2d(2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, classes))
    return model.to(memory_format=torch.channels_last)


def widen(model, classes):
    """The old classes keep their rows of the head, and the head keeps its name."""
    old, new = model[-1], nn.Linear(model[-1].in_features, classes)
    with torch.no_grad():
        new.weight[: old.out_features] = old.weight
        new.bias[: old.out_features] = old.bias
    model[-1] = new


def digits(root, classes, train):
    data = MNIST(root, train, download=True)
    chosen = torch.isin(data.targets, torch.tensor(classes))
    return TensorDataset(data.data[chosen, None] / 255, data.targets[chosen])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("month", choices=["first", "second"])
    parser.add_argument("--data-root", default="data")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)

    model = network(5)
    rwalk, memory, scores = RWalk(model), ExemplarMemory(50), AccuracyMatrix()
    parts = {"model": model, "rwalk": rwalk, "memory": memory, "scores": scores}
    k = 1 if args.month == "first" else 2
    if k == 2:
        saved = torch.load("deployed.pt", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        widen(model, 10)

    train = digits(args.data_root, TASKS[k - 1], train=True)
    loader = DataLoader(memory.join(train), 64, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
        optimizer, EPOCHS * len(loader)
    )
    with rwalk.task(optimizer):
        for x, y in (batch for _ in range(EPOCHS) for batch in loader):
            optimizer.zero_grad()
            F.cross_entropy(memory.adjust(model(x)), y).backward()
            optimizer.step()
            schedule.step()
    memory.add(model, train)

    tests = [digits(args.data_root, classes, train=False) for classes in TASKS[:k]]
    print("Accuracy on each task:", scores.evaluate(model, tests))
    print(scores)
    state = {name: part.state_dict() for name, part in parts.items()}
    torch.save(state, "deployed.pt" if k == 1 else "updated.pt")


if __name__ == "__main__":
    main()
