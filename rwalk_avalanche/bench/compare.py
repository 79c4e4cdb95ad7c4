"""Comparing any strategies on any Avalanche benchmark."""

from __future__ import annotations

import gc
import os
import time
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping

import torch
from avalanche.training.templates import SupervisedTemplate

from .. import reference_accuracies, rwalk_metrics
from ..core.checks import check_choice, check_count
from ..core.no_trace import seeded
from ..results.collection import Results
from ..results.files import file_stem, run_name
from .identity import digest
from .store import Store
from .sweep import Reference, Row, Training, sweep
from .workers import Progress, one_line

MakeStrategy = Callable[[], SupervisedTemplate]

# The attributes of plugins that tables show, and what they call each.
_PLUGIN_SETTINGS = {
    "ewc_lambda": "lambda",
    "si_lambda": "lambda",
    "steps": "steps",
    "mem_size": "memory",
    "per_class": "exemplars",
}


def compare(
    methods: Mapping[str, MakeStrategy],
    benchmark: Any,
    *,
    seeds: Iterable[int] = (0,),
    head: str | None = None,
    reference: MakeStrategy | None = None,
    out: str | os.PathLike[str] = "results",
    jobs: int = 1,
    dataset: str | None = None,
    stream: str = "test",
    train_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Results:
    """Train each method with each seed, evaluating after every task.

    Each run gets a result file in ``out``. A run whose code, settings, data and seed
    are those of a stored one is not trained again. A run that fails is named in the
    table, and the others go on.

    :param methods: by name, functions that return a new strategy with a new model.
    :param benchmark: an Avalanche benchmark, or a function from the seed to one.
    :param seeds: each seeds Python, NumPy and torch before its strategy is made.
    :param head: as for :func:`rwalk_metrics`. It changes no method's training.
    :param reference: returns a strategy for the joint model that intransigence needs.
        It is trained once for each seed.
    :param out: the folder of result files.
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
    for name, make in [*methods.items(), ("reference", reference or dict)]:
        if not isinstance(name, str) or not callable(make):
            raise ValueError(
                f"{name!r} must name a function that returns a new strategy"
            )
    check_choice("head", head, (None, "single", "multi"))
    check_count("jobs", jobs, low=1)
    store, options = Store(Path(out)), dict(train_options or {})
    data_by_seed, shared = _describe_benchmark(benchmark, seeds, stream)
    shared.update({"dataset": dataset or "benchmark", "head": head})
    joint = reference and {**shared, "method": "joint", **_describe(reference, {})}

    settings, failures = {}, []
    for name, make in methods.items():
        try:
            settings[name] = {**shared, "method": name, **_describe(make, options)}
        except Exception as error:  # one failed method must not cost the others
            failures.append(f"{name} failed: {one_line(error)}")
    rows = []
    for seed in seeds:
        task = benchmark, seed, head, stream
        joint_models = None
        if joint and reference:
            config = {**joint, "seed": seed}
            run = partial(_train_reference, reference, *task)
            stem = file_stem(config, data_by_seed[seed])
            joint_models = Reference(stem, config, shared["tasks"], True, run)
        for name, own in settings.items():
            config = {**own, "seed": seed}
            stem = file_stem(config, data_by_seed[seed])
            train = partial(_train, methods[name], *task, options)
            training = Training(stem, shared["tasks"], train)
            rows.append(Row(stem, run_name(name, head), config, training, joint_models))
    results = sweep(rows, store, jobs, "task", progress)
    results.failures[:0] = failures
    return results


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
        train, test = ([e.dataset for e in streams[name]] for name in ("train", stream))
        if len(test) < len(train):
            raise ValueError(
                f"each of the {len(train)} tasks needs a test set, and stream "
                f"{stream!r} has {len(test)}"
            )
        has_task_labels = [hasattr(e, "task_labels") for e in streams["train"]]
        digests[seed] = digest(train, test, has_task_labels)
        lengths.add(len(train))
    if len(lengths) > 1:
        raise ValueError("the benchmark must have as many tasks for every seed")
    family = digest(digests[0], getattr(benchmark, "__code__", callable(benchmark)))
    shared = {"data_sha256": family, "tasks": lengths.pop(), "stream": stream}
    return {seed: digests.get(seed, digests[0]) for seed in seeds}, shared


def _describe(make: MakeStrategy, options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that tables show, and a digest of everything else."""
    with seeded(0):
        strategy, second = make(), make()
    _check_new(strategy, second)
    code = digest(strategy, getattr(make, "__code__", None), options)
    settings = _shown_settings(strategy)
    del strategy, second
    gc.collect()  # strategies are cyclic, and their models may be large
    return {**settings, "code": code}


def _shown_settings(strategy: SupervisedTemplate) -> dict[str, Any]:
    rate = strategy.optimizer.param_groups[0].get("lr", 0)
    settings = {
        "network": type(strategy.model).__name__,
        "optimizer": type(strategy.optimizer).__name__,
        "lr": float(rate),
        "epochs": strategy.train_epochs,
        "batch_size": strategy.train_mb_size,
    }
    for part in (strategy, *strategy.plugins):
        for owner in part, getattr(part, "storage_policy", None):
            for attribute, key in _PLUGIN_SETTINGS.items():
                value = getattr(owner, attribute, None)
                if isinstance(value, Real) or (key == "lambda" and value == "auto"):
                    settings[key] = getattr(value, "item", lambda v=value: v)()
    return settings


def _check_new(strategy: Any, second: Any) -> None:
    if not isinstance(strategy, SupervisedTemplate) and not hasattr(
        strategy, "evaluator"
    ):
        raise ValueError(f"its function returned {strategy!r}, which is not a strategy")

    def parts(owner: Any) -> dict[int, Any]:
        trainable = [p for p in owner.model.parameters() if p.requires_grad]
        return {id(part): part for part in (*trainable, *owner.plugins)}

    common = [part for key, part in parts(strategy).items() if key in parts(second)]
    if common or strategy.clock.train_iterations:
        what = type(common[0]).__name__ if common else "training"
        raise ValueError(
            f"its function must return a new, untrained strategy with a new model and "
            f"plugins each time, and two of them share a {what}"
        )


def _train(
    make: MakeStrategy,
    benchmark: Any,
    seed: int,
    head: str | None,
    stream: str,
    options: Mapping[str, Any],
    configs: Any,
    checkpoint: Path,
    on_task: Progress,
) -> list[dict[str, Any]]:
    start, benchmark = time.perf_counter(), _benchmark_for(benchmark, seed)
    tests = list(benchmark.streams[stream])
    with seeded(seed):
        strategy = make()
        (metric,) = rwalk_metrics(head=head, suffix="_compare")
        strategy.evaluator.metrics = [*strategy.evaluator.metrics, metric]
        for k, experience in enumerate(benchmark.train_stream, 1):
            strategy.train(experience, **options)
            if not all(torch.isfinite(p).all() for p in strategy.model.parameters()):
                raise ValueError(f"training diverged in task {k}")
            strategy.eval(tests[:k])
            on_task()
    matrix = metric.matrix(stream)
    if len(matrix) != k or any(None in row for row in matrix):
        raise ValueError("some accuracies could not be measured: see the warning above")
    return [{"accuracy": matrix, "seconds": time.perf_counter() - start}]


def _train_reference(
    make: MakeStrategy,
    benchmark: Any,
    seed: int,
    head: str | None,
    stream: str,
    on_task: Progress,
) -> list[float | None]:
    return reference_accuracies(
        make,
        _benchmark_for(benchmark, seed),
        head=head,
        last_only=True,
        stream=stream,
        seed=seed,
        progress=False,
    )
