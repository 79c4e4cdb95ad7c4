"""Comparing any strategies on any Avalanche benchmark."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from avalanche.benchmarks import CLScenario
from avalanche.core import BasePlugin
from avalanche.models import MultiTaskModule
from avalanche.training.templates import SupervisedTemplate

from .. import LossMaskPlugin, SolvedHeadPlugin, reference_accuracies, rwalk_metrics
from .._base.checks import check_choice, check_count
from .._base.no_trace import seeded
from .._base.parameters import unwrap
from ..results.collection import Results
from ..results.files import Settings, file_stem, run_name, with_settings
from .engine.plan import Accuracies, Progress, Reference, Row, Run, Session, Training
from .engine.shipping import Shipped
from .engine.store import Store
from .engine.table import DEFAULT_SEARCH_SEEDS, DEFAULT_TRIALS, run_table
from .engine.workers import one_line, workers_for
from .method import MakeStrategy, Method, as_method, new_strategy
from .user_data import benchmark_for, check_streams, digest_of, validation_stream


def compare(
    methods: Mapping[str, MakeStrategy | Method],
    benchmark: CLScenario | Callable[[int], CLScenario],
    *,
    seeds: Iterable[int] = (0,),
    head: str | None = None,
    reference: MakeStrategy | Method | None = None,
    intransigence: str = "last",
    trials: int = DEFAULT_TRIALS,
    search_seeds: Iterable[int] = DEFAULT_SEARCH_SEEDS,
    out: str | os.PathLike[str] = "results",
    resume: bool = False,
    jobs: int = 1,
    dataset: str | None = None,
    stream: str = "test",
    train_options: Mapping[str, object] | None = None,
    progress: bool = True,
) -> Results:
    """Train each method with each seed, evaluating after every task.

    Each run gets a result file in ``out``. A stored run of the same name, declared
    settings, seed and data moves to ``out/earlier``, unless it is resumed. A run that
    fails is named in the table, and the others go on. Inside
    ``joblib.parallel_config("dask")``, all training goes to the Dask cluster.

    :param methods: by name, functions that return a new strategy with a new model, or
        a :class:`Method` of such a function, its settings and its search.
        :func:`baselines` makes those of known methods.
    :param benchmark: an Avalanche benchmark, or a function from the seed to one.
    :param seeds: each seeds Python, NumPy and torch before its strategy is made.
    :param head: as for :func:`rwalk_metrics`. It changes no method's training.
    :param reference: returns a strategy for the joint model that intransigence needs.
        It is trained once for each seed.
    :param intransigence: ``"all"`` trains a joint model for each k, and not only the
        ``"last"``.
    :param trials: the most settings that each method's search tries. They are scored on
        the stream ``valid``, ``validation`` or ``val``, or else on a tenth held out of
        each task. Their files go to ``out/trials``.
    :param search_seeds: a trial's score is its mean average accuracy over these.
    :param out: the folder of result files.
    :param resume: reuse stored runs, and train only the others. Your code is not
        looked at: after changing it, leave this out, or change the name or settings.
    :param jobs: the number of runs at a time.
    :param dataset: the benchmark's name in tables.
    :param stream: the name of the stream to evaluate on.
    :param train_options: keyword arguments for each call of a method's ``train``.
    :param progress: show a progress bar.

    Example::

        def make(*others):
            return make_strategy(plugins=[LossMaskPlugin(), *others], train_epochs=4)

        methods = {"Fine-tuning": make, "RWalk": lambda: make(RWalkPlugin())}
        results = compare(methods, benchmark, seeds=[0, 1], head="multi")
        print(results)
        assert results.to_pandas().average_accuracy.min() > 0.85
    """
    if not isinstance(methods, Mapping) or not methods:
        raise ValueError("compare needs a mapping from names to functions")
    declared = {name: as_method(name, method) for name, method in methods.items()}
    joint = None if reference is None else as_method("reference", reference)
    if joint and joint.search:
        raise ValueError("the reference cannot have a search: give it settings")
    check_choice("head", head, (None, "single", "multi"))
    check_choice("intransigence", intransigence, ("last", "all"))
    check_count("trials", trials, low=1)
    seeds, search_seeds = _checked_seeds(seeds), _checked_seeds(search_seeds)
    workers = workers_for(check_count("jobs", jobs, low=1))
    store, options = Store(Path(out)), dict(train_options or {})
    ship = partial(Shipped, to_workers=workers.count > 1)

    planner = _Planner(ship(benchmark), dataset or "benchmark", head, stream, options)
    references = {}
    if joint:
        shipped, last_only = ship(joint), intransigence == "last"
        references = {s: planner.reference(shipped, s, last_only) for s in seeds}
    rows, failures = [], []
    for name, method in declared.items():
        try:
            shipped = ship((method, options))
        except ValueError as error:  # one failed method must not cost the others
            failures.append(f"{name} failed: {one_line(error)}")
        else:
            rows.append(planner.row(name, shipped, seeds, search_seeds, references))
    results = run_table(
        rows, store, workers, trials=trials, resume=resume, progress=progress
    )
    results.failures[:0] = failures
    return results


def _checked_seeds(seeds: Iterable[int]) -> list[int]:
    distinct = list(dict.fromkeys(check_count("a seed", seed) for seed in seeds))
    if not distinct:
        raise ValueError("compare needs a seed")
    return distinct


class _Scoring(NamedTuple):
    """How a run is seeded and scored."""

    seed: int
    head: str | None
    stream: str
    is_trial: bool = False


class _Planner:
    """Turns the methods of one call into the engine's rows."""

    def __init__(
        self,
        benchmark: Shipped,
        dataset: str,
        head: str | None,
        stream: str,
        options: Mapping[str, object],
    ) -> None:
        self._benchmark, self._dataset = benchmark, dataset
        self._head, self._stream, self._options = head, stream, options
        self._digests: dict[tuple[int, str], tuple[str, int]] = {}
        first = benchmark_for(benchmark.open(), seed=0)
        check_streams(first, stream)
        self._validation = validation_stream(first, stream)

    def row(
        self,
        name: str,
        shipped: Shipped,
        seeds: list[int],
        search_seeds: list[int],
        references: Mapping[int, Reference],
    ) -> Row:
        """Plan one method, which is shipped with the options of ``train``."""
        method, _ = shipped.open()

        def run(chosen: Settings, scoring: _Scoring) -> Run:
            config = {**self._config(name, scoring), **_describe(self._options)}
            config = with_settings(config, {**method.settings, **chosen})
            begin = partial(_begin, shipped, chosen, scoring)
            training = Training(
                file_stem(config), config["tasks"], begin, self._benchmark, name
            )
            return Run(
                run_name(name, self._head),
                config,
                training,
                scoring.stream,
                None if scoring.is_trial else references.get(scoring.seed),
                seed_data=self._data(scoring.seed, scoring.stream)[0],
            )

        finals = [_Scoring(seed, self._head, self._stream) for seed in seeds]
        trials = [_Scoring(s, self._head, self._validation, True) for s in search_seeds]
        for key, values in method.search.items():  # refuse what no file could hold
            for value in values if isinstance(values, list) else [values.low]:
                run({key: value}, finals[0])
        return Row(
            name,
            method.search or None,
            trial=lambda chosen: [run(chosen, scoring) for scoring in trials],
            final=lambda chosen: [run(chosen, scoring) for scoring in finals],
        )

    def reference(self, method: Shipped, seed: int, last_only: bool) -> Reference:
        """Plan the joint models of one seed."""
        scoring = _Scoring(seed, self._head, self._stream)
        config = self._config("joint", scoring)
        config["data_sha256"], _ = self._data(seed, self._stream)
        config = with_settings(config, method.open().settings)
        train = partial(_train_reference, method, scoring, last_only)
        return Reference(config, last_only, train, self._benchmark)

    def _config(self, name: str, scoring: _Scoring) -> Settings:
        digest, tasks = self._data(0, scoring.stream)  # seed 0 names the family
        if self._data(scoring.seed, scoring.stream)[1] != tasks:
            raise ValueError("the benchmark must have as many tasks for every seed")
        return {
            "data_sha256": digest,
            "tasks": tasks,
            "stream": scoring.stream,
            "dataset": self._dataset,
            "head": self._head,
            "method": name,
            "seed": scoring.seed,
        }

    def _data(self, seed: int, stream: str) -> tuple[str, int]:
        """Give a digest of the seed's data, and its number of tasks."""
        benchmark = self._benchmark.open()
        key = seed if callable(benchmark) else 0, stream
        if key not in self._digests:
            made = benchmark_for(benchmark, *key)
            check_streams(made, stream)
            self._digests[key] = digest_of(made, stream), len(list(made.train_stream))
        return self._digests[key]


def _describe(options: Mapping[str, object]) -> Settings:
    """Write ``train_options`` as one setting. An object counts by its key alone."""
    if not options:
        return {}
    plain = (bool, int, float, str, type(None))
    listed = (
        f"{key}={value}" if isinstance(value, plain) else key
        for key, value in sorted(options.items())
    )
    return {"train_options": ", ".join(listed)}


# ---------------------------------------------------------------------- on a worker


@contextmanager
def _begin(
    method_and_options: Shipped,
    chosen: Settings,
    scoring: _Scoring,
    benchmark: Shipped,
    on_progress: Progress,
) -> Iterator[Session]:
    """Make a method's strategy, with the ``chosen`` settings beside its own."""
    method, options = method_and_options.open()
    seed, head, stream, is_trial = scoring
    made = benchmark_for(benchmark.open(), seed, stream)
    if is_trial and options.get("eval_streams"):  # which may be the test stream
        options = {**options, "eval_streams": [made.streams[stream]]}
    method = replace(method, settings={**method.settings, **chosen})

    def report_the_task_before(k: int) -> None:
        if k > 1:
            on_progress(1)

    with seeded(seed), new_strategy(method) as strategy:
        (metric,) = rwalk_metrics(head=head, suffix="_compare")
        strategy.evaluator.metrics = [*strategy.evaluator.metrics, metric]
        yield Session(
            strategy,
            made,
            {head: metric},
            [stream],
            options,
            _loss_mask(strategy),
            before_task=report_the_task_before,
        )


def _loss_mask(strategy: SupervisedTemplate) -> str:
    """Say what the loss covers, as far as this package's plugins and the model show."""

    def plugins_of(*kinds: type) -> list[BasePlugin]:
        return [p for p in strategy.plugins if set(kinds) & set(type(p).__mro__)]

    heads = {mask.head for mask in plugins_of(LossMaskPlugin)}
    if "multi" in heads or isinstance(unwrap(strategy.model), MultiTaskModule):
        return "task"
    if solved := plugins_of(SolvedHeadPlugin):
        return "seen" if solved[0].has_replay(strategy) else "task"
    return "seen" if heads else "none"


def _train_reference(
    method: Shipped,
    scoring: _Scoring,
    last_only: bool,
    benchmark: Shipped,
    on_progress: Progress,
) -> Accuracies:
    with ExitStack() as strategies:
        return reference_accuracies(
            lambda: strategies.enter_context(new_strategy(method.open())),
            benchmark_for(benchmark.open(), scoring.seed),
            head=scoring.head,
            last_only=last_only,
            stream=scoring.stream,
            seed=scoring.seed,
            progress=False,
        )
