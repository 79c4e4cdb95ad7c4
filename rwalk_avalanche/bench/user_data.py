"""A user's benchmark: its checks, its digest, and the data that a search scores on."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from numbers import Number

import numpy as np
import torch
from avalanche.benchmarks import CLScenario, benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset

from .._base.checks import check_choice
from .._base.no_trace import own_randomness, seeded

HELD_OUT = "held-out"  # the name of the stream, where the benchmark has none
_USUAL_NAMES = "valid", "validation", "val"
_HELD_OUT_SHARE = 0.1
_DESCRIPTION = """benchmark task_label task_labels classes_in_this_experience
    classes_seen_so_far previous_classes future_classes"""


def benchmark_for(
    benchmark: CLScenario | Callable[[int], CLScenario], seed: int, stream: str = ""
) -> CLScenario:
    """Make the benchmark of this seed, split if ``stream`` is the held-out one."""
    with seeded(seed):
        made = benchmark(seed) if callable(benchmark) else benchmark
        return _with_held_out_stream(made) if stream == HELD_OUT else made


def check_streams(benchmark: CLScenario, stream: str) -> None:
    """Refuse a benchmark that cannot train, or cannot test each task on ``stream``."""
    streams = getattr(benchmark, "streams", {})
    if "train" not in streams:
        raise ValueError(f"the benchmark has no train stream: {benchmark!r}")
    check_choice("stream", stream, streams)
    tasks, tests = len(list(streams["train"])), len(list(streams[stream]))
    if tests < tasks and tests != 1:  # one for all is split by the tasks' classes
        raise ValueError(
            f"each of the {tasks} tasks needs a test set, and stream {stream!r} has "
            f"{tests}"
        )


def validation_stream(benchmark: CLScenario, reported: str) -> str:
    """Name the stream that a search scores on, which is never the reported one."""
    if reported in _USUAL_NAMES:
        return HELD_OUT
    return next((name for name in _USUAL_NAMES if name in benchmark.streams), HELD_OUT)


def _with_held_out_stream(benchmark: CLScenario) -> CLScenario:
    """Make a benchmark without a test stream, and with a tenth of each task held out.

    Avalanche's own split would drop the task labels of the experiences.
    """
    tasks, draws = list(benchmark.train_stream), torch.Generator().manual_seed(0)
    streams: dict[str, list[AvalancheDataset]] = {"train": [], HELD_OUT: []}
    for number, task in enumerate(tasks, 1):
        if len(task.dataset) < 2:
            raise ValueError(f"task {number} has too few samples to hold some out")
        order = torch.randperm(len(task.dataset), generator=draws).tolist()
        count = max(1, round(_HELD_OUT_SHARE * len(order)))
        streams["train"].append(task.dataset.subset(sorted(order[count:])))
        streams[HELD_OUT].append(task.dataset.subset(sorted(order[:count])).eval())
    split = benchmark_from_datasets(**streams)
    for stream in split.streams.values():
        for experience, task in zip(stream, tasks):
            for name in _DESCRIPTION.split():
                if hasattr(task, name) and not hasattr(experience, name):
                    setattr(experience, name, getattr(task, name))
    return split


def digest_of(benchmark: CLScenario, stream: str) -> str:
    """Hash every sample of training and of ``stream``, under seeded transforms."""
    total = hashlib.sha256()
    with own_randomness(seed=0):
        for name, transforms in ("train", "train"), (stream, "eval"):
            for experience in benchmark.streams[name]:
                data = experience.dataset.with_transforms(transforms)
                has_task_labels = hasattr(experience, "task_labels")
                total.update(f"{len(data)} {has_task_labels}".encode())
                for index in range(len(data)):
                    for part in _contents(data[index]):
                        total.update(part)
    return total.hexdigest()[:16]


def _contents(value: object) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
        yield f"{value.dtype}{value.shape}".encode()
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, (Number, str, bytes, type(None))):
        yield repr(value).encode()
    elif isinstance(value, (Mapping, list, tuple)):
        yield b"%d" % len(value)
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _contents(item)
    elif hasattr(value, "__array_interface__"):  # an array, or an image
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}".encode()
        yield from (
            _contents(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
        )
    else:
        yield pickle.dumps(value)
