"""The search of ``compare`` and of ``rwalk-bench``, and the cost columns."""

import json

import pytest
import torch
from avalanche.training.plugins import LwFPlugin, ReplayPlugin
from helpers import SGD, Heads, benchmark, benchmark_of, dataset, on, strategy
from optuna.distributions import FloatDistribution, IntDistribution

from rwalk_avalanche import (
    ExemplarReplayPlugin,
    LossMaskPlugin,
    Method,
    RWalkPlugin,
    compare,
    load_results,
)
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.bench.engine.plan import Row, Run
from rwalk_avalanche.bench.engine.search import choose
from rwalk_avalanche.bench.methods import METHODS
from rwalk_avalanche.results.collection import Results

TWO_TASKS = (0, 1), (2, 3)
MADE = []
FILE_NAME = {"method": "", "head": None, "seed": 0}


def make(lr=0.1, **others):
    MADE.append({"lr": lr, **others})
    if lr < 0:
        raise RuntimeError("no such rate")
    return strategy([LossMaskPlugin()], optimizer=lambda p: SGD(p, lr=lr))


@pytest.fixture
def run(tmp_path):
    MADE.clear()
    options = {"out": tmp_path, "head": "multi", "progress": False}
    return lambda methods, data=None, **more: compare(
        methods, data or benchmark(TWO_TASKS), **{**options, **more}
    )


def test_the_best_trial_is_trained_past_those_that_fail(run):
    method = Method(make, {"width": 7}, {"lr": [1e-9, 0.2, -1, 1e38]})
    results = run({"Mine": method}, seeds=[0, 1])
    assert [(r["config"]["lr"], r["config"]["width"]) for r in results] == [
        (0.2, 7)
    ] * 2
    assert "The search went on past" in str(results)


def test_a_result_has_the_record_of_its_search(run):
    results = run({"Mine": Method(make, search={"lr": [1e-9, 0.2, -1, 0.3e-9]})})
    assert results[0]["search"] == {
        "trials": 4,
        "failed": 1,
        "searched": ["lr"],
        "at_edge": ["lr"],
        "validation_accuracy": max(t["average_accuracy"] for t in results.trials),
    }


def test_trials_read_the_validation_stream_and_stay_out_of_tables(run, tmp_path):
    results = run({"Mine": Method(make, search={"lr": [0.1, 0.2]})})
    assert [trial["config"]["stream"] for trial in results.trials] == ["valid"] * 2
    assert load_results(tmp_path) == results


def test_a_method_whose_trials_all_fail_costs_no_other(run):
    results = run({"Hopeless": Method(make, search={"lr": [-1, -2]}), "Bare": make})
    (failure,) = results.failures
    assert "Hopeless failed in all its trials" in failure and "no such rate" in failure
    assert [result["config"]["method"] for result in results] == ["Bare"]


def test_a_rerun_counts_each_stored_run_once_whatever_was_chosen(run):
    for rate in 0.1, 0.2:
        run({"Mine": Method(make, search={"lr": [rate]})}, resume=True)
    assert run({"Mine": Method(make, search={"lr": [0.3]})}).reusable == 1


def test_stored_trials_are_resumed_and_an_edge_is_marked(run):
    methods = {"Mine": Method(make, search={"lr": [1e-9, 1e-8, 0.2], "a": ["x"]})}
    first = run(methods)
    MADE.clear()
    again = run(methods, resume=True)
    assert not MADE and again[0] == first[0] and len(again.trials.reused) == 3
    assert " 0.2* " in str(again) and "* was chosen at the edge" in str(again)


@pytest.mark.parametrize("reported", ["test", "valid"])
def test_without_a_validation_stream_it_holds_out_part_of_each_task(run, reported):
    data, events = benchmark(TWO_TASKS, tasks=[0, 1], each=20), []

    def noted(x):
        events.append("read")
        return x

    class Watched(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return noted(super().__getitem__(index))

    tests = []
    for task, experience in enumerate(data.test_stream):
        x, y, _ = torch.utils.data.default_collate(list(experience.dataset))
        tests.append(dataset(x, y, task, kind=Watched))
    trains = [experience.dataset for experience in data.train_stream]
    data = benchmark_of(**{"train": trains, reported: tests})
    seen = {"train": set(), "eval": set()}

    def make(lr):
        events.append("made")
        is_trial = events.count("made") <= 2

        def note(phase):
            return lambda s: is_trial and seen[phase].update(s.mb_x[:, 0].tolist())

        plugin = on(before_forward=note("train"), before_eval_forward=note("eval"))
        return strategy([plugin], Heads, lambda p: SGD(p, lr=lr), eval_every=1)

    events.clear()
    options = {"eval_streams": [data.streams[reported]]}
    method = Method(make, search={"lr": [0.1, 0.2]})
    results = run({"Mine": method}, data, stream=reported, train_options=options)
    first_trial = events.index("made")  # before it, a digest has read the data
    assert events[first_trial:][:4] == ["made", "made", "made", "read"]
    assert not results.failures
    assert (len(seen["train"]), len(seen["eval"])) == (72, 8)
    assert not seen["train"] & seen["eval"]


def searched(space, trials, score):
    """The settings that a search tries, and its choice, without any training."""
    tried = []

    def plan(settings):
        return [Run("", {**FILE_NAME, "chosen": settings}, None, "valid")]

    def train(runs):
        tried.extend(run.config["chosen"] for run in runs)
        return Results(
            {"config": r.config, "average_accuracy": score(**r.config["chosen"])}
            for r in runs
        )

    return tried, choose([Row("", space, plan, None)], trials, train)[0][0]


@pytest.mark.parametrize(
    "space, trials, count",
    [
        ({"a": [1, 2, 3], "b": ["x", None]}, 12, 6),
        ({"a": range(13), "b": ["x"]}, 12, 12),
        ({"a": IntDistribution(1, 3), "b": [[1], [2]]}, 12, 6),
        ({"a": FloatDistribution(0.01, 100, log=True), "b": [1, 2]}, 7, 7),
    ],
)
def test_a_search_is_seeded_and_tries_nothing_twice(space, trials, count):
    def score(a, b):
        return 1 / (1 + abs(a - 2))

    (tried, choice), again = (searched(space, trials, score) for _ in range(2))
    assert (tried, choice) == again and len(set(map(repr, tried))) == len(
        tried
    ) == count
    assert choice.settings == max(tried, key=lambda settings: score(**settings))


def test_later_trials_come_nearer_to_the_best_and_mark_the_end_of_a_range():
    tried, choice = searched({"a": FloatDistribution(0, 1)}, 30, lambda a: a)
    early, late = (
        sum(settings["a"] for settings in half) for half in (tried[:15], tried[15:])
    )
    assert late > early + 2 and choice.record["at_edge"] == ["a"]


@pytest.mark.parametrize(
    "search, cause",
    [
        ({"lr": 0.1}, "a list of values"),
        ({"lr": []}, "a list of values"),
        ({"width": [1]}, "both in its settings"),
        ({"seed": [1]}, "settings cannot have seed"),
        ({"kind": [1, object()]}, "a setting must be"),
    ],
)
def test_a_bad_search_is_refused_before_any_training(run, search, cause):
    with pytest.raises(ValueError, match=cause):
        run({"Good": make, "Bad": Method(make, {"width": 7}, search)})
    assert not MADE


def test_the_table_has_the_costs_and_the_mask(run):
    plugins = {
        "Plain": list,
        "Ours": lambda: [ExemplarReplayPlugin(3), LossMaskPlugin("single")],
        "Stock": lambda: [ReplayPlugin(12)],
        "LwF": lambda: [LwFPlugin(), LossMaskPlugin()],
        "RWalk": lambda: [RWalkPlugin()],
    }
    results = run({name: lambda p=p: strategy(p()) for name, p in plugins.items()})
    table, model = results.to_pandas().set_index("method"), 4 * (42 + 48)
    assert table.loss_mask.tolist() == ["none", "seen", "none", "task", "none"]
    carried = table.carried_bytes
    assert [carried[name] for name in ("Plain", "Stock", "RWalk")] == [
        0,
        240,
        8 * model,
    ]
    assert 240 <= carried["Ours"] < 500 and model <= carried["LwF"] <= 2 * model
    assert all(0 < r["training_seconds"] < r["seconds"] + 0.01 for r in results)
    text = results.table(["training_seconds", "carried_bytes", "loss_mask"])
    assert all(part in text for part in ("Training (s)", "(MB)", "to the task"))


def test_a_part_that_cannot_be_counted_does_not_cost_the_run(run):
    def unreadable():
        plugin = on()
        plugin.data = torch.utils.data.Subset([], [0])
        return strategy([plugin])

    with pytest.warns(UserWarning, match="bytes carried are unknown"):
        (result,) = run({"Mine": unreadable})
    assert result["carried_bytes"] is None


def test_intransigence_can_be_had_for_every_task(run):
    last, every = (
        run({"Mine": make}, reference=make, intransigence=which, resume=True)[0][
            "reference"
        ]
        for which in ("last", "all")
    )
    assert last[0] is None and None not in every and last[1] == every[1]


SEARCH = (
    "compare --methods vanilla rwalk --heads multi --steps 4 --no-intransigence"
    " --tasks 2 --trials 3 --search lr=1e-9,0.01 lambda=0.01..1"
)


def bench(command, out):
    return main([*command.split(), "--out", str(out)])


def test_the_runner_searches_what_each_rows_method_has(tmp_path):
    assert bench(SEARCH, tmp_path) == 0
    rwalk, vanilla = (result["search"] for result in load_results(tmp_path))
    assert (rwalk["searched"], rwalk["trials"]) == (["lr", "lambda"], 3)
    assert (vanilla["searched"], vanilla["trials"]) == (["lr"], 2)


def test_the_runners_trials_have_the_validation_split_and_their_own_steps(tmp_path):
    bench(f"{SEARCH} --search-steps 2", tmp_path)

    def protocols(folder):
        configs = (result["config"] for result in load_results(folder))
        return {(c["validation"], c["seed"], c["steps"]) for c in configs}

    assert protocols(tmp_path / "trials") == {(True, 100, 2)}
    assert protocols(tmp_path) == {(False, 0, 4)}


def test_a_repeated_search_of_the_runner_changes_nothing(tmp_path):
    def stored():
        assert bench(SEARCH, tmp_path) == 0
        return json.dumps(load_results(tmp_path) + load_results(tmp_path / "trials"))

    assert stored() == stored()


def test_a_bare_search_has_the_ranges_of_the_table_of_methods(tmp_path):
    bench(
        "run --method ewc --steps 2 --tasks 2 --no-intransigence --trials 4", tmp_path
    )
    low, high = METHODS["ewc"].lambdas
    tried = {trial["config"]["lambda"] for trial in load_results(tmp_path / "trials")}
    assert len(tried) == 4 and low <= min(tried) < max(tried) <= high


@pytest.mark.parametrize("clash", ["--lr 0.1", "--validation"])
def test_a_flag_that_clashes_with_the_search_is_named(tmp_path, capsys, clash):
    assert bench(f"{SEARCH} {clash}", tmp_path) == 1
    assert clash.split()[0] in capsys.readouterr().err


def test_the_runners_kronecker_rows_start_from_the_default_lambda(tmp_path):
    flags = (
        "run --recipe paper --fisher kronecker --steps 2 --tasks 2 --no-intransigence"
    )
    assert main([*flags.split(), "--exemplars", "2", "--out", str(tmp_path)]) == 0
    (result,) = load_results(tmp_path)
    assert result["config"]["lambda"] == 0.1 and "RWalk-K-S" in result["name"]
