"""Grouping runs into tables, and averaging each row's seeds."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from ..metrics.measures import (
    Score,
    as_scored,
    average_accuracy,
    forgetting,
    intransigence,
)
from .names import METHODS, PROTOCOLS, is_runners, protocol

MEASURES = ["average_accuracy", "forgetting", "intransigence"]
COSTS = ["training_seconds", "carried_bytes"]

# Settings that a table's title or a row's name already gives.
_NAMED_ELSEWHERE = {
    *("dataset", "data_sha256", "tasks", "model", "recipe", "class_order_seed"),
    *("validation", "stream", "method", "head", "seed", "code", "gaussians"),
    "solved_head",
}

Run = Mapping[str, Any]


class TableRow(NamedTuple):
    """The runs that differ only in their seed.

    A mean is NaN unless every seed has that measure, and a deviation needs two seeds.
    """

    runs: list[Run]
    means: list[float]
    deviations: list[float]

    @property
    def config(self) -> dict[str, Any]:
        return self.runs[0]["config"]

    @property
    def search(self) -> Mapping[str, Any]:
        """What the files say of the search that chose the settings, if one did."""
        return next(filter(None, (run.get("search") for run in self.runs)), {})

    def mean_of(self, cost: str) -> float:
        """NaN unless every seed has this cost."""
        values = [run.get(cost) for run in self.runs]
        return fmean(math.nan if value is None else value for value in values)

    @property
    def score(self) -> Score | None:
        return as_scored(self.runs[0]["accuracy"]).score


def measures_of(run: Run) -> dict[str, float | None]:
    """A, F and I after the last task, from the matrix."""
    accuracy, reference = run["accuracy"], run["reference"]
    values = (
        average_accuracy(accuracy),
        forgetting(accuracy) if len(accuracy) > 1 else None,
        intransigence(accuracy, reference) if reference else None,
    )
    return dict(zip(MEASURES, values))


def table_order(run: Run) -> list[Any]:
    """By protocol, then the runner's methods in its order, and users' as they come."""
    config = run["config"]
    place = [PROTOCOLS.index(protocol(run))]
    if not is_runners(run):
        return [*place, len(METHODS)]
    strength = config.get("lambda") or 0
    place += [list(METHODS).index(config["method"]), config.get("exemplars", 0)]
    return [*place, -1 if strength == "auto" else strength, config.get("steps", 0)]


def _title(run: Run, with_digest: bool) -> str:
    config, score = run["config"], as_scored(run["accuracy"]).score
    order, digest = config.get("class_order_seed"), config.get("data_sha256", "")[:8]
    better = "lower" if score and score.lower_is_better else "higher"
    parts: list[Any] = [
        config.get("dataset", "") + (f" ({digest})" if with_digest and digest else ""),
        f"{config['tasks']} tasks",
        config.get("model"),
        "recipe" in config and f"{config['recipe']} recipe",
        order is not None and f"class order {order}",
        config.get("validation") and "validation split",
        config.get("stream", "test") != "test" and f"{config['stream']} stream",
        score and f"{score.name} ({better} is better)",
    ]
    return ", ".join(filter(None, parts))


def sections(results: Sequence[Run]) -> dict[str, list[TableRow]]:
    """The rows of each table, by its title: data, tasks, model and recipe."""
    runs = sorted(results, key=table_order)
    frame = pd.DataFrame([measures_of(run) for run in runs], None, MEASURES, float)
    digests = defaultdict(set)
    for config in (run["config"] for run in runs if "data_sha256" in run["config"]):
        digests[config.get("dataset")].add(config["data_sha256"])
    frame["title"] = [
        _title(run, len(digests[run["config"].get("dataset")]) > 1) for run in runs
    ]
    frame["row"] = [
        json.dumps([run["name"], {**run["config"], "seed": None}], sort_keys=True)
        for run in runs
    ]
    frame["seed"] = [
        run["config"].get("seed", -place) for place, run in enumerate(runs)
    ]
    frame = frame.drop_duplicates(["row", "seed"])  # a copied file counts once
    rows = frame.groupby(["title", "row"], sort=False)
    complete = rows[MEASURES].count().eq(rows.size(), axis=0)
    means, deviations = (
        s.where(complete) for s in (rows[MEASURES].mean(), rows[MEASURES].std())
    )
    members, tables = rows.indices, defaultdict(list)
    for key, mean, deviation in zip(
        means.index, means.to_numpy(), deviations.to_numpy()
    ):
        own = [runs[place] for place in frame.index[members[key]]]
        own.sort(key=lambda run: run["config"].get("seed", 0))
        tables[key[0]].append(TableRow(own, mean.tolist(), deviation.tolist()))
    return dict(sorted(tables.items()))


def differing_settings(rows: Sequence[TableRow]) -> list[str]:
    """The settings in which rows differ, beyond what their names say."""
    values = defaultdict(set)
    for row in rows:
        for key, value in row.config.items():
            if key not in _NAMED_ELSEWHERE and value is not None:
                values[key].add(repr(value))
    # A method may lack a setting. But where two rows of one method differ, show it.
    namesakes = defaultdict(list)
    for row in rows:
        namesakes[row.runs[0]["name"]].append(row.config)

    def tells_apart(key: str) -> bool:
        groups = namesakes.values()
        return any(len({repr(c.get(key)) for c in group}) > 1 for group in groups)

    def is_optional(key: str) -> bool:
        return any(key not in row.config for row in rows)

    shown = [
        k for k, v in values.items() if v - {min(v)} or is_optional(k) or tells_apart(k)
    ]
    shown = [key for key in ("lambda", "steps") if key in values] + shown
    shown += [key for row in rows for key in row.search.get("searched", ())]
    distinct = {
        (row.runs[0]["name"], *(repr(row.config.get(k)) for k in shown)) for row in rows
    }
    return list(dict.fromkeys(shown + ["code"] * (len(distinct) < len(rows))))
