"""The data that a search scores on, which is never the stream that is reported."""

from __future__ import annotations

from typing import Any

import torch
from avalanche.benchmarks import benchmark_from_datasets

HELD_OUT = "held-out"  # the name of the stream, where the benchmark has none
_USUAL_NAMES = "valid", "validation", "val"
_HELD_OUT_SHARE = 0.1
_DESCRIPTION = """benchmark task_label task_labels classes_in_this_experience
    classes_seen_so_far previous_classes future_classes"""


def validation_stream(benchmark: Any, reported: str) -> str:
    """The name of the benchmark's own validation stream, or else ``HELD_OUT``."""
    own = (name for name in _USUAL_NAMES if name in benchmark.streams)
    return HELD_OUT if reported in _USUAL_NAMES else next(own, HELD_OUT)


def with_held_out_stream(benchmark: Any) -> Any:
    """A benchmark without a test stream, and with a tenth of each task held out.

    Avalanche's own split would drop the task labels of the experiences.
    """
    tasks, draws = list(benchmark.train_stream), torch.Generator().manual_seed(0)
    streams: dict[str, list[Any]] = {"train": [], HELD_OUT: []}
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
