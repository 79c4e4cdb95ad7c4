"""Grouping runs into tables and rows, and testing each row against the best."""

from __future__ import annotations

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from ..metrics import measures
from .files import Result, Settings
from .names import full_name, protocol, table_order

LEVEL = 0.05  # of the test


class Measure(NamedTuple):
    """How a table shows a measure.

    :ivar is_score: whether it is a mean of scores, and not a difference between them.
    :ivar is_loss: whether a lower value is better, for a score where higher is.
    """

    symbol: str
    meaning: str
    is_score: bool = False
    is_loss: bool = False


MEASURES = {
    "average_accuracy": Measure("A", "average accuracy", is_score=True),
    "average_incremental_accuracy": Measure(
        "AIA", "the mean of A after each task", is_score=True
    ),
    "forgetting": Measure("F", "forgetting", is_loss=True),
    "backward_transfer": Measure("BWT", "backward transfer"),
    "intransigence": Measure("I", "intransigence", is_loss=True),
}


def measures_of(run: Result) -> dict[str, float | None]:
    """Compute the measures after the last task. One that it lacks is None."""
    accuracy, reference = run["accuracy"], run["reference"]
    values: dict[str, float | None] = dict.fromkeys(MEASURES)
    values["average_accuracy"] = measures.average_accuracy(accuracy)
    values["average_incremental_accuracy"] = measures.average_incremental_accuracy(
        accuracy
    )
    if len(accuracy) > 1:
        values["forgetting"] = measures.forgetting(accuracy)
        values["backward_transfer"] = measures.backward_transfer(accuracy)
    if reference:
        values["intransigence"] = measures.intransigence(accuracy, reference)
    return values


class TableRow:
    """The runs that differ only in their seed."""

    def __init__(self, runs: Iterable[Result]) -> None:
        self.runs = sorted(runs, key=lambda run: run["config"].get("seed", 0))
        self.first = self.runs[0]
        self.config: Settings = self.first["config"]
        self.score = measures.as_scored(self.first["accuracy"]).score
        # What the files say of the search that chose the settings, if one did.
        self.search: Settings = next(
            filter(None, (run.get("search") for run in self.runs)), {}
        )

    @cached_property
    def _values(self) -> list[Result]:
        return [{**run, **measures_of(run)} for run in self.runs]

    def by_seed(self, key: str) -> dict[int | None, float]:
        """Give a measure or a cost of each run, with NaN where it has none."""
        return {
            run["config"].get("seed"): math.nan if run.get(key) is None else run[key]
            for run in self._values
        }

    def mean(self, key: str) -> float:
        """Average over the seeds. It is NaN unless every seed has a value."""
        return fmean(self.by_seed(key).values())

    def deviation(self, key: str) -> float:
        """Give the standard deviation over seeds, or NaN for one seed."""
        if len(self.runs) < 2 or math.isnan(self.mean(key)):
            return math.nan
        return stdev(self.by_seed(key).values())


def sections(results: Iterable[Result]) -> dict[str, list[TableRow]]:
    """Give the rows of each table, by its title: data, tasks, model and recipe."""
    runs = sorted(results, key=table_order)
    digests = defaultdict(set)
    for config in (run["config"] for run in runs if "data_sha256" in run["config"]):
        digests[config.get("dataset")].add(config["data_sha256"])
    groups: dict[tuple[str, str], dict[int | None, Result]] = defaultdict(dict)
    for run in runs:
        config = run["config"]
        title = _title(run, with_digest=len(digests[config.get("dataset")]) > 1)
        row = json.dumps([full_name(run), {**config, "seed": None}], sort_keys=True)
        groups[title, row].setdefault(config.get("seed"), run)  # a copy counts once
    tables = defaultdict(list)
    for (title, _), by_seed in groups.items():
        tables[title].append(TableRow(by_seed.values()))
    return dict(sorted(tables.items()))


def _title(run: Result, with_digest: bool) -> str:
    config, score = run["config"], measures.as_scored(run["accuracy"]).score
    dataset = config.get("dataset", "")
    if with_digest and "data_sha256" in config:
        dataset += f" ({config['data_sha256'][:8]})"
    parts = [dataset, f"{config['tasks']} tasks", config.get("model")]
    if "recipe" in config:
        parts.append(f"{config['recipe']} recipe")
    if config.get("class_order_seed") is not None:
        parts.append(f"class order {config['class_order_seed']}")
    if config.get("validation"):
        parts.append("validation split")
    if config.get("stream", "test") != "test":
        parts.append(f"{config['stream']} stream")
    if score:
        better = "lower" if score.lower_is_better else "higher"
        parts.append(f"{score.name} ({better} is better)")
    return ", ".join(filter(None, parts))


class Verdict(NamedTuple):
    """One row on one measure.

    :ivar p: of its gap to the best row, or NaN for that row and where there is no test.
    :ivar is_best: whether it has the best mean among several rows.
    """

    p: float = math.nan
    is_best: bool = False

    @property
    def is_level(self) -> bool:
        """Tell whether the test cannot tell this row from the best."""
        return self.p >= LEVEL


def verdicts(rows: Sequence[TableRow], measure: str) -> list[Verdict]:
    """Set each row against the best of its protocol, on the seeds that both have.

    The test is a two-sided paired t-test, and needs two seeds. The best row is picked
    after looking, so Holm's correction counts all pairs of the rows.
    """
    found, groups = dict.fromkeys(rows, Verdict()), defaultdict(list)
    for row in rows:
        if not math.isnan(row.mean(measure)):
            groups[protocol(row.first)].append(row)
    kind, score = MEASURES[measure], rows[0].score
    is_loss = kind.is_loss or (kind.is_score and score and score.lower_is_better)
    for group in groups.values():
        best = (min if is_loss else max)(group, key=lambda row: row.mean(measure))
        found[best] = Verdict(is_best=len(group) > 1)
        tests = {row: _paired(row, best, measure) for row in group if row is not best}
        tested = sorted(
            (r for r in tests if not math.isnan(tests[r])), key=tests.__getitem__
        )
        corrected, pairs = 0.0, math.comb(len(tested) + 1, 2)
        for rank, row in enumerate(tested):
            corrected = min(1.0, max(corrected, tests[row] * (pairs - rank)))
            found[row] = Verdict(corrected)
    return list(found.values())


def _paired(row: TableRow, best: TableRow, measure: str) -> float:
    ours, theirs = row.by_seed(measure), best.by_seed(measure)
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    if len(pairs) < 2:
        return math.nan
    if all(math.isclose(a, b, abs_tol=1e-12) for a, b in pairs):
        return 1.0
    from scipy.stats import ttest_rel  # which takes a second to load

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # all gaps are the same
        return float(ttest_rel(*zip(*pairs)).pvalue)
