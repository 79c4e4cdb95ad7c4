"""Every plugin and plain-loop class on a second device, against the CPU.

Each run saves its state after a task, and goes on from a new object that loads it.
``test_second_device.py`` runs this file in a process of its own.
"""

from functools import partial

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training.plugins import ReplayPlugin
from helpers import SGD, blobs, noisy, strategy, through_file
from second_device import DEVICE
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import rwalk_avalanche as rw

each_place = pytest.mark.parametrize("data_is_there", [False, True])


def data_on(device, classes):
    x, y = blobs(classes, each=6)
    data = TensorDataset(x.to(device), y.to(device))
    data.targets = y.tolist()
    return data


def assert_as_on_the_cpu(run):
    torch.testing.assert_close(
        run(DEVICE), run(torch.device("cpu")), check_device=False, atol=1e-4, rtol=1e-3
    )


def test_the_device_refuses_what_cuda_refuses():
    there = torch.ones(2).to(DEVICE)
    assert (there * torch.tensor(2.0))[torch.tensor([1])].tolist() == [2]
    with pytest.raises(RuntimeError, match="mixes"):
        there + torch.ones(2)
    with pytest.raises(RuntimeError, match="mixes"):
        torch.ones(2)[there.long()]


PLUGINS = {
    "online": lambda: [rw.RWalkPlugin(1), rw.LossMaskPlugin("multi")],
    "auto": lambda: [rw.RWalkPlugin("auto"), rw.InMemoryPlugin()],
    "kronecker": lambda: [rw.RWalkPlugin(fisher="kronecker", fisher_samples=4)],
    "exact": lambda: [rw.EWCPlusPlusPlugin(fisher="exact", fisher_samples=4)],
    "path": lambda: [rw.PathIntegralPlugin(), rw.ExemplarReplayPlugin(2, "uniform")],
    "mof": lambda: [rw.ExemplarReplayPlugin(2), rw.InMemoryPlugin()],
    "plane": lambda: [rw.ExemplarReplayPlugin(2, "plane", "weighted")],
    "entropy": lambda: [rw.ExemplarReplayPlugin(2, "entropy")],
    "gaussians": lambda: [rw.GaussianReplayPlugin(1, 1)],
    "layer": lambda: [rw.GaussianReplayPlugin(1, 1, layer_name="3")],
    "solved": lambda: [rw.SolvedHeadPlugin(), rw.RWalkPlugin()],
    "buffer": lambda: [ReplayPlugin(4, storage_policy=rw.PerClassBuffer(max_size=4))],
}


@each_place
@pytest.mark.parametrize("name", PLUGINS)
def test_plugins(name, data_is_there):
    def run(device):
        data = data_on(device if data_is_there else "cpu", range(4))
        streams = nc_benchmark(data, data, 2, False, shuffle=False)
        (metric,) = rw.rwalk_metrics(head="single")
        options = {"device": device, "metrics": [metric], "train_epochs": 1}
        learner = strategy(PLUGINS[name](), lambda: noisy().to(device), **options)
        for task in streams.train_stream:
            learner.train(task, pin_memory=False)
            learner.eval(streams.test_stream, pin_memory=False)
            metric.load_state_dict(through_file(metric.state_dict()))
            for place, new in enumerate(PLUGINS[name]()):
                load_into(new, learner.plugins[place], streams.train_stream)
                learner.plugins[place] = new
        return learner.model.state_dict(), metric.matrix()

    assert_as_on_the_cpu(run)


def load_into(new, old, stream):
    if isinstance(new, ReplayPlugin):
        state = through_file(old.storage_policy.state_dict())
        new.storage_policy.load_state_dict(state, stream)
    elif hasattr(new, "state_dict"):
        new.load_state_dict(through_file(old.state_dict()))


def test_capacity_metrics():
    def run(device):
        data, plugin = data_on("cpu", range(4)), rw.RWalkPlugin()
        (metric,) = rw.capacity_metrics(plugin)
        options = {"device": device, "metrics": [metric]}
        learner = strategy([plugin], lambda: noisy().to(device), **options)
        streams = nc_benchmark(data, data, 2, False, shuffle=False)
        learner.train(streams.train_stream, pin_memory=False)
        return through_file(metric.state_dict())["costs"]

    assert_as_on_the_cpu(run)


LOOPS = {
    "rwalk": (rw.RWalk, partial(rw.ExemplarMemory, 2)),
    "path": (rw.PathIntegral, partial(rw.GaussianMemory, 1, 1)),
    "kronecker": (
        partial(rw.EWCPlusPlus, fisher="kronecker", fisher_samples=4),
        partial(rw.ExemplarMemory, 2, "plane"),
    ),
}


@each_place
@pytest.mark.parametrize("name", LOOPS)
def test_plain_loops(name, data_is_there):
    def new_parts(model):
        make_regulariser, make_memory = LOOPS[name]
        return make_regulariser(model), make_memory(), rw.AccuracyMatrix(head="single")

    def run(device):
        torch.manual_seed(0)
        model, place = noisy().to(device), device if data_is_there else "cpu"
        tasks = [data_on(place, [0, 1]), data_on(place, [2, 3])]
        regulariser, memory, scores = parts = new_parts(model)
        regulariser.protect(data_on(place, [4, 5]), samples=4, strength=1)
        for k, data in enumerate(tasks, 1):
            with regulariser.task(optimizer := SGD(model.parameters()), data):
                for x, y in DataLoader(memory.join(data), 6):
                    optimizer.zero_grad()
                    logits = memory.adjust(model(x.to(device)))
                    F.cross_entropy(logits, y.to(device)).backward()
                    optimizer.step()
            memory.add(model, data)
            scores.evaluate(model, tasks[:k])
            states = [through_file(part.state_dict()) for part in parts]
            regulariser, memory, scores = parts = new_parts(model)
            for part, state in zip(parts, states):
                part.load_state_dict(state)
        return model.state_dict(), list(scores)

    assert_as_on_the_cpu(run)


def test_the_fisher_runs_where_the_task_trained():
    model, data, places = noisy().to(DEVICE), data_on("cpu", [0, 1]), set()
    model.register_forward_pre_hook(lambda _, inputs: places.add(inputs[0].device))
    with rw.RWalk(model, fisher="kronecker").task(
        optimizer := SGD(model.parameters()), data
    ):
        model(data.tensors[0].to(DEVICE)).sum().backward()
        optimizer.step()
        model.cpu()  # as Lightning does
    assert places == {DEVICE} and all(weight.is_cpu for weight in model.parameters())
