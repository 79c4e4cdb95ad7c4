"""Comparing any strategies on any Avalanche benchmark."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from .. import reference_accuracies, rwalk_metrics
from ..core.checks import check_choice, check_count
from ..core.no_trace import seeded
from ..results.collection import Results
from ..results.files import file_stem, run_name, with_settings
from .data_digest import digest_of_streams
from .method import MakeStrategy, Method, as_method, new_strategy
from .shipping import Shipped
from .store import Store
from .sweep import PlannedRun, Reference, Training, sweep
from .task_loop import train_tasks
from .workers import Progress, one_line


def compare(
    methods: Mapping[str, MakeStrategy | Method],
    benchmark: Any,
    *,
    seeds: Iterable[int] = (0,),
    head: str | None = None,
    reference: MakeStrategy | Method | None = None,
    out: str | os.PathLike[str] = "results",
    resume: bool = False,
    jobs: int = 1,
    dataset: str | None = None,
    stream: str = "test",
    train_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Results:
    """Train each method with each seed, evaluating after every task.

    Each run gets a result file in ``out``. A stored run of the same name, declared
    settings, seed and data moves to ``out/earlier``, unless it is resumed. A run that
    fails is named in the table, and the others go on.

    :param methods: by name, functions that return a new strategy with a new model, or
        a :class:`Method` of such a function and its settings.
    :param benchmark: an Avalanche benchmark, or a function from the seed to one.
    :param seeds: each seeds Python, NumPy and torch before its strategy is made.
    :param head: as for :func:`rwalk_metrics`. It changes no method's training.
    :param reference: returns a strategy for the joint model that intransigence needs.
        It is trained once for each seed.
    :param out: the folder of result files.
    :param resume: reuse stored runs, and train only the others. Your code is not
        looked at: after changing it, leave this out, or change the name or settings.
    :param jobs: the number of runs at a time.
    :param dataset: the benchmark's name in tables.
    :param stream: the name of the stream to evaluate on.
    :param train_options: keyword arguments for each call of a method's ``train``.
    :param progress: show a progress bar.

    Example::

        methods = {
            "Fine-tuning": make_strategy,
            "RWalk": lambda: make_strategy(plugins=[RWalkPlugin()]),
        }
        print(compare(methods, benchmark, seeds=[0, 1], head="multi"))
    """
    seeds = list(dict.fromkeys(check_count("a seed", seed) for seed in seeds))
    if not seeds or not isinstance(methods, Mapping) or not methods:
        raise ValueError("compare needs a seed, and a mapping from names to functions")
    declared = {name: as_method(name, method) for name, method in methods.items()}
    joint = None if reference is None else as_method("reference", reference)
    check_choice("head", head, (None, "single", "multi"))
    check_count("jobs", jobs, low=1)
    store, options = Store(Path(out)), dict(train_options or {})
    data_by_seed, shared = _describe_benchmark(benchmark, seeds, stream)
    shared.update({"dataset": dataset or "benchmark", "head": head})
    tasks, ship = shared["tasks"], partial(Shipped, to_workers=jobs > 1)
    shipped_benchmark = ship(benchmark)
    shipped_joint = joint and ship(joint)

    shipped, failures = {}, []
    for name, method in declared.items():
        try:
            shipped[name] = ship((method, options))
        except ValueError as error:  # one failed method must not cost the others
            failures.append(f"{name} failed: {one_line(error)}")
    runs = []
    for seed, data in data_by_seed.items():
        setting = shipped_benchmark, seed, head, stream
        joint_models = None
        if joint and shipped_joint:
            config = {**shared, "method": "joint", "seed": seed, "data_sha256": data}
            config = with_settings(config, joint.settings)
            run = partial(_train_reference, shipped_joint, *setting)
            joint_models = Reference(file_stem(config), config, tasks, True, run)
        for name, own in shipped.items():
            config = {**shared, "method": name, "seed": seed, **_describe(options)}
            config = with_settings(config, declared[name].settings)
            stem = file_stem(config)
            training = Training(stem, tasks, partial(_train, own, *setting), name)
            runs.append(
                PlannedRun(
                    stem, run_name(name, head), config, training, joint_models, data
                )
            )
    results = sweep(runs, store, jobs, resume=resume, unit="task", progress=progress)
    results.failures[:0] = failures
    return results


def _describe(options: Mapping[str, Any]) -> dict[str, str]:
    """``train_options`` as one setting. What is not a plain value counts by its key."""
    plain = (bool, int, float, str, type(None))
    listed = (
        f"{key}={value}" if isinstance(value, plain) else key
        for key, value in sorted(options.items())
    )
    return {"train_options": ", ".join(listed)} if options else {}


def _benchmark_for(benchmark: Any, seed: int) -> Any:
    if not callable(benchmark):
        return benchmark
    with seeded(seed):
        return benchmark(seed)


def _describe_benchmark(
    benchmark: Any, seeds: list[int], stream: str
) -> tuple[dict[int, str], dict[str, Any]]:
    """A digest of each seed's data, and the settings that all runs on it share."""
    digests, lengths = {}, set()
    for seed in {0, *seeds} if callable(benchmark) else {0}:  # seed 0 names the family
        made = _benchmark_for(benchmark, seed)
        streams = getattr(made, "streams", {})
        if "train" not in streams:
            raise ValueError(f"the benchmark has no train stream: {made!r}")
        check_choice("stream", stream, streams)
        train, test = list(streams["train"]), list(streams[stream])
        if len(test) < len(train):
            raise ValueError(
                f"each of the {len(train)} tasks needs a test set, and stream "
                f"{stream!r} has {len(test)}"
            )
        digests[seed] = digest_of_streams(train, test)
        lengths.add(len(train))
    if len(lengths) > 1:
        raise ValueError("the benchmark must have as many tasks for every seed")
    shared = {"data_sha256": digests[0], "tasks": lengths.pop(), "stream": stream}
    return {seed: digests.get(seed, digests[0]) for seed in seeds}, shared


def _train(
    method_and_options: Shipped,
    benchmark: Shipped,
    seed: int,
    head: str | None,
    stream: str,
    configs: Any,
    checkpoint: Path,
    on_task: Progress,
) -> list[dict[str, Any]]:
    start, (method, options) = time.perf_counter(), method_and_options.open()
    made = _benchmark_for(benchmark.open(), seed)
    with seeded(seed), new_strategy(method) as strategy:
        (metric,) = rwalk_metrics(head=head, suffix="_compare")
        strategy.evaluator.metrics = [*strategy.evaluator.metrics, metric]
        train_tasks(
            strategy,
            made,
            streams=[stream],
            options=options,
            after_task=lambda k: on_task(),
        )
    matrix = metric.matrix(stream)
    if len(matrix) != configs[0]["tasks"] or any(None in row for row in matrix):
        raise ValueError("some accuracies could not be measured: see the warning above")
    return [{"accuracy": matrix, "seconds": time.perf_counter() - start}]


def _train_reference(
    method: Shipped,
    benchmark: Shipped,
    seed: int,
    head: str | None,
    stream: str,
    on_task: Progress,
) -> list[float | None]:
    with ExitStack() as strategies:
        return reference_accuracies(
            lambda: strategies.enter_context(new_strategy(method.open())),
            _benchmark_for(benchmark.open(), seed),
            head=head,
            last_only=True,
            stream=stream,
            seed=seed,
            progress=False,
        )
