"""Comparing any strategies on any Avalanche benchmark."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from ..core.checks import check_choice, check_count
from ..results.collection import Results
from ..results.files import file_stem, run_name, with_settings
from . import user_training
from .cluster import Cluster
from .data_digest import digest_of_streams
from .method import MakeStrategy, Method, as_method
from .search import Choice, Search, choose, no_choice
from .shipping import Shipped
from .store import Store
from .sweep import PlannedRun, Reference, Training, sweep
from .user_training import Setting, benchmark_for
from .validation import validation_stream
from .workers import one_line


def compare(
    methods: Mapping[str, MakeStrategy | Method],
    benchmark: Any,
    *,
    seeds: Iterable[int] = (0,),
    head: str | None = None,
    reference: MakeStrategy | Method | None = None,
    intransigence: str = "last",
    trials: int = 12,
    search_seeds: Iterable[int] = (100,),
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
    fails is named in the table, and the others go on. Inside
    ``joblib.parallel_config("dask")``, all training goes to the Dask cluster.

    :param methods: by name, functions that return a new strategy with a new model, or
        a :class:`Method` of such a function, its settings and its search.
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
    seeds, search_seeds = (
        list(dict.fromkeys(check_count("a seed", seed) for seed in own))
        for own in (seeds, search_seeds)
    )
    if not (seeds and search_seeds and isinstance(methods, Mapping) and methods):
        raise ValueError("compare needs a seed, and a mapping from names to functions")
    declared = {name: as_method(name, method) for name, method in methods.items()}
    joint = None if reference is None else as_method("reference", reference)
    if joint and joint.search:
        raise ValueError("the reference cannot have a search: give it settings")
    check_choice("head", head, (None, "single", "multi"))
    check_choice("intransigence", intransigence, ("last", "all"))
    check_count("jobs", jobs, low=1)
    check_count("trials", trials, low=1)
    store, options, cluster = (
        Store(Path(out)),
        dict(train_options or {}),
        Cluster.from_joblib(),
    )
    ship = partial(Shipped, to_workers=jobs > 1 or cluster is not None)
    train = partial(
        sweep, workers=cluster or jobs, resume=resume, unit="task", progress=progress
    )
    validation = validation_stream(
        _checked(benchmark_for(benchmark, 0), stream), stream
    )
    shared = {"dataset": dataset or "benchmark", "head": head}
    planner = _Planner(ship(benchmark), shared, options)
    shipped_joint = joint and ship(joint)

    failures = []
    for name, method in declared.items():
        try:
            planner.methods[name] = method, ship((method, options))
        except ValueError as error:  # one failed method must not cost the others
            failures.append(f"{name} failed: {one_line(error)}")
        else:
            planner.check_settings(name)
    searches = [
        Search(
            name, method.search, partial(planner.trial, name, search_seeds, validation)
        )
        for name, (method, _) in planner.methods.items()
        if method.search
    ]
    joint_models = {
        seed: planner.reference(
            joint, shipped_joint, Setting(seed, head, stream), intransigence == "last"
        )
        for seed in seeds
        if joint and shipped_joint
    }
    set_aside = 0
    if searches and not resume:  # before the search, which may be interrupted too
        settings = [Setting(seed, head, stream) for seed in seeds]
        set_aside = planner.set_aside(store, settings, planner.methods)
        settings = [Setting(seed, head, validation) for seed in search_seeds]
        planner.set_aside(store.trials(), settings, [s.name for s in searches])
        for reference_model in joint_models.values():
            store.set_aside(reference_model.stem)
    found, tried = choose(searches, trials, lambda runs: train(runs, store.trials()))
    choices = {search.name: choice for search, choice in zip(searches, found)}
    failures += [no_choice(name, tried) for name, own in choices.items() if own is None]

    runs = []
    for seed in seeds:
        setting = Setting(seed, head, stream)
        for name in planner.methods:
            if choice := choices.get(name, Choice({}, {})):
                run = planner.run(name, choice.settings, setting)
                runs.append(
                    run._replace(reference=joint_models.get(seed), search=choice.record)
                )
    results = train(runs, store)
    results.reusable += set_aside
    results.failures[:0] = failures
    results.trials = tried if searches else None
    return results


class _Planner:
    """Makes the runs of one call.

    :param shared: the settings that all of them have.
    :ivar methods: by name, each as it was declared and as it is shipped.
    """

    def __init__(
        self, benchmark: Shipped, shared: dict[str, Any], options: Mapping[str, Any]
    ) -> None:
        self._benchmark, self._shared, self._options = benchmark, shared, options
        self._digests: dict[tuple[int, str], tuple[str, int]] = {}
        self.methods: dict[str, tuple[Method, Shipped]] = {}

    def check_settings(self, name: str) -> None:
        """Refuse now what a result file could not hold."""
        method = self.methods[name][0]
        reserved = dict.fromkeys(["data_sha256", "stream", "method"], "")
        config = {**self._shared, **reserved, "tasks": 1, "seed": 0}
        with_settings(config, method.settings)
        for key, values in method.search.items():
            ends = getattr(values, "choices", None) or (
                values if isinstance(values, Iterable) else [values.low]
            )
            for value in ends:
                with_settings(config, {key: value})

    def _data(self, seed: int, stream: str) -> tuple[str, int]:
        """A digest of the seed's data, and its number of tasks."""
        benchmark = self._benchmark.open()
        key = seed if callable(benchmark) else 0, stream
        if key not in self._digests:
            streams = _checked(benchmark_for(benchmark, *key), stream).streams
            train, test = list(streams["train"]), list(streams[stream])
            self._digests[key] = digest_of_streams(train, test), len(train)
        return self._digests[key]

    def _config(self, name: str, setting: Setting) -> dict[str, Any]:
        digest, tasks = self._data(0, setting.stream)  # seed 0 names the family
        if self._data(setting.seed, setting.stream)[1] != tasks:
            raise ValueError("the benchmark must have as many tasks for every seed")
        data = {"data_sha256": digest, "tasks": tasks, "stream": setting.stream}
        return {**data, **self._shared, "method": name, "seed": setting.seed}

    def run(self, name: str, chosen: dict[str, Any], setting: Setting) -> PlannedRun:
        """A method's run, with the settings that a search has ``chosen``."""
        method, shipped = self.methods[name]
        config = {**self._config(name, setting), **_describe(self._options)}
        config = with_settings(config, {**method.settings, **chosen})
        stem, run = file_stem(config), partial(
            user_training.train, shipped, chosen, setting
        )
        training = Training(stem, config["tasks"], run, self._benchmark, name)
        digest = self._data(setting.seed, setting.stream)[0]
        return PlannedRun(
            stem, run_name(name, setting.head), config, training, None, digest
        )

    def set_aside(
        self, store: Store, settings: list[Setting], names: Iterable[str]
    ) -> int:
        """Set aside and count these methods' runs, whatever their searches chose."""
        stored, count = list(store.results()), 0
        for name, setting in product(names, settings):
            fixed = self.run(name, {}, setting).config
            searched = self.methods[name][0].search
            for stem, result in stored:
                config = result["config"]
                if {k: v for k, v in config.items() if k not in searched} == fixed:
                    store.set_aside(stem)
                    count += 1
        return count

    def trial(
        self, name: str, seeds: list[int], stream: str, chosen: dict[str, Any]
    ) -> list[PlannedRun]:
        """The runs that score one choice of settings."""
        settings = (Setting(seed, self._shared["head"], stream, True) for seed in seeds)
        return [self.run(name, chosen, setting) for setting in settings]

    def reference(
        self, joint: Method, shipped: Shipped, setting: Setting, last_only: bool
    ) -> Reference:
        """The joint models of one seed."""
        digest, tasks = self._data(setting.seed, setting.stream)
        config = {**self._config("joint", setting), "data_sha256": digest}
        config = with_settings(config, joint.settings)
        run = partial(user_training.train_reference, shipped, setting, last_only)
        return Reference(
            file_stem(config), config, tasks, last_only, run, self._benchmark
        )


def _describe(options: Mapping[str, Any]) -> dict[str, str]:
    """``train_options`` as one setting. What is not a plain value counts by its key."""
    plain = (bool, int, float, str, type(None))
    listed = (
        f"{key}={value}" if isinstance(value, plain) else key
        for key, value in sorted(options.items())
    )
    return {"train_options": ", ".join(listed)} if options else {}


def _checked(benchmark: Any, stream: str) -> Any:
    streams = getattr(benchmark, "streams", {})
    if "train" not in streams:
        raise ValueError(f"the benchmark has no train stream: {benchmark!r}")
    check_choice("stream", stream, streams)
    tasks, tests = (len(list(streams[name])) for name in ("train", stream))
    if tests < tasks and tests != 1:  # one for all is split by the tasks' classes
        raise ValueError(
            f"each of the {tasks} tasks needs a test set, and stream {stream!r} has "
            f"{tests}"
        )
    return benchmark
