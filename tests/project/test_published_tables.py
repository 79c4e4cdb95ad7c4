"""The published tables are those of the committed runs, and of today's recipes."""

from pathlib import Path

import pandas as pd
import pytest

from rwalk_avalanche import load_results
from rwalk_avalanche.bench.paper.recipes import make_config
from rwalk_avalanche.results import tables
from rwalk_avalanche.results.rows import sections

RESULTS = Path(__file__).parents[2] / "benchmarks/results"
GIVEN = [
    "dataset",
    "data_sha256",
    "tasks",
    "validation",
    "model",
    "recipe",
    "device",
    "bf16",
    "solved_head",
]
RESNET = "slim-resnet18"
UNSET = {"fisher": "", "lambda": 0, "repeats": 0, "optimizer": "", "solved_head": 0}
each_table = pytest.mark.parametrize(
    "dataset", ["digits", "mnist", "permuted-mnist", "cifar100"]
)


def runs(dataset):
    results = load_results(RESULTS / "runs" / dataset)
    assert results and not results.failures
    return results


def from_the_recipe(config, own=()):
    """Make the config's row again, keeping only its ``own`` settings."""
    row = (config[key] for key in ("method", "head", "exemplars", "seed"))
    options = {key: config.get(key) for key in [*GIVEN, *own]}
    if config["fisher"] == "kronecker":
        options.update(fisher="kronecker")
    return make_config(options, *row).to_json()


@each_table
def test_each_run_has_its_recipes_settings(dataset):
    for config in (run["config"] for run in runs(dataset)):
        own = ["lambda", "lr", "repeats"] if config["model"] == RESNET else []
        assert from_the_recipe(config, own) == config


@each_table
def test_the_table_shows_the_runs(dataset):
    table = (RESULTS / f"table_{dataset}.md").read_text("utf-8")
    assert table == tables.as_markdown(sections(runs(dataset)))


def trials_of(dataset):
    trials = pd.concat(map(pd.read_csv, RESULTS.glob(f"tuning_*_{dataset}.csv")))
    columns = {name: trials.get(name, unset) for name, unset in UNSET.items()}
    return trials.assign(**columns).fillna(UNSET)


@each_table
def test_each_tuned_row_has_the_settings_of_its_best_trial(dataset):
    trials = trials_of(dataset)
    row = ["model", "method", "head", "exemplars", "fisher", "solved_head"]
    settings = ["lambda", "lr", "repeats", "optimizer"]
    scores = trials.groupby(row + settings, sort=False).average_accuracy.mean()
    best = scores.groupby(level=row, sort=False).max()
    configs = [r["config"] for r in runs(dataset) if r["config"]["recipe"] == "tuned"]
    searched = [config for config in configs if config["model"] != RESNET]
    for trial in trials[trials.model == RESNET].to_dict("records"):
        searched.append(from_the_recipe(trial))
    assert trials.validation.all() and searched
    assert {config["seed"] for config in configs}.isdisjoint(trials.seed)
    for config in searched:
        filled = {name: config.get(name) or unset for name, unset in UNSET.items()}
        key = tuple({**config, **filled}[name] for name in row + settings)
        assert scores[key] == pytest.approx(best[key[: len(row)]], abs=1e-6)


def test_permuted_mnist_has_the_searched_settings_under_either_head():
    for config in (run["config"] for run in runs("permuted-mnist")):
        options = {key: config.get(key) for key in [*GIVEN, "fisher"]}
        multi = make_config(options, config["method"], "multi", 0, 0)
        assert (multi.lr, multi.strength) == (config["lr"], config["lambda"])
