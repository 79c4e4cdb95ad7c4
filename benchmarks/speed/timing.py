"""What the benchmark scripts share."""

import argparse
import gc
import json
import platform
import time
from itertools import accumulate
from pathlib import Path
from types import FunctionType, ModuleType

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch.profiler import profile
from torch.utils.data import TensorDataset

RESULTS = Path(__file__).parents[1] / "results/speed"


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--out", type=Path, default=RESULTS)
    result.add_argument(
        "--data-root", type=Path, default=Path.home() / ".avalanche/data"
    )
    return result


def naive(model, plugins=(), cls=Naive, **options):
    """Adam, batch 64, no logging."""
    return cls(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        plugins=list(plugins),
        evaluator=EvaluationPlugin(loggers=[]),
        **{"train_mb_size": 64, "eval_mb_size": 256, **options},
    )


def random_stream(shape, tasks, per_class, classes_per_task=2):
    """A training stream of Gaussian noise."""
    y = torch.arange(tasks * classes_per_task).repeat(per_class)
    data = TensorDataset(torch.randn(len(y), *shape), y)
    data.targets = y.tolist()
    return nc_benchmark(data, data, tasks, False, shuffle=False).train_stream


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def peak_bytes(function, *args, device_type="cpu"):
    """Find the most tensor memory that the call adds at one time."""
    with profile(profile_memory=True) as trace:
        function(*args)
    changes = [
        (event.start_ns(), event.nbytes())
        for event in trace.profiler.kineto_results.events()
        if event.name() == "[memory]"
        and event.device_type().name.lower() == device_type
    ]
    return max(accumulate(change for _, change in sorted(changes)))


def tensor_bytes(root):
    """Bytes of all the tensor storage that ``root`` keeps alive."""
    seen, storages, todo = set(), {}, [root]
    while todo:
        item = todo.pop()
        if id(item) in seen or isinstance(item, (type, ModuleType, FunctionType)):
            continue
        seen.add(id(item))
        if isinstance(item, torch.nn.Parameter):
            continue  # the model's own
        if isinstance(item, torch.Tensor):
            storage = item.untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
        else:
            todo += gc.get_referents(item)
    return sum(storages.values())


def save(out, name, figures):
    """Print the figures, and write them with a note of the machine."""
    machine = {
        "processor": platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    if torch.cuda.is_initialized():
        machine["gpu"] = torch.cuda.get_device_name()
    rounded = json.loads(json.dumps(figures), parse_float=lambda n: round(float(n), 3))
    text = json.dumps({"machine": machine, **rounded}, indent=1)
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.json").write_text(text + "\n")
    print(text)
