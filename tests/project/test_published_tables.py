"""The published tables are those of the committed runs, and of today's recipes."""

from pathlib import Path

import pytest

from rwalk_avalanche import load_results
from rwalk_avalanche.bench.recipes import make_config
from rwalk_avalanche.results import summary, tables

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
]
LONG = {"lr": 1e-3, "strength": 2, "repeats": 1}
# The diagonal's tuned CIFAR-100 rows that are longer than the recipe's, by their steps.
OWN_SETTINGS = {2000: {"lr": 2e-3, "strength": 3}, 3000: LONG, 5000: LONG}
pytestmark = pytest.mark.parametrize("dataset", ["digits", "mnist", "cifar100"])


def runs(dataset):
    results = load_results(RESULTS / "runs" / dataset)
    assert results and not results.failures
    return results


def test_each_run_has_its_recipes_settings(dataset):
    for config in (run["config"] for run in runs(dataset)):
        row = (config[key] for key in ("method", "head", "exemplars", "seed"))
        options = {key: config[key] for key in GIVEN}
        steps = config["steps"]
        if config["fisher"] == "kronecker":
            options.update(fisher="kronecker", steps=steps)
        elif config["recipe"] == "tuned" and steps in OWN_SETTINGS:
            options.update(OWN_SETTINGS[steps], steps=steps)
        # A row that predates a correction has no revision, and its table says so.
        today = make_config(options, *row).to_json()
        assert {**today, "revision": None} == {**config, "revision": None}


def test_the_table_shows_the_runs(dataset):
    table = (RESULTS / f"table_{dataset}.md").read_text("utf-8")
    assert table == tables.as_markdown(summary.sections(runs(dataset)))
