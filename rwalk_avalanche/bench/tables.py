"""Results averaged over seeds, as plain text, Markdown, CSV and LaTeX."""

from __future__ import annotations

import csv
import io
import json
from collections import defaultdict
from statistics import fmean, stdev
from typing import Any, Iterable, NamedTuple, Sequence

from .. import average_accuracy, forgetting, intransigence
from ..results.escaping import csv_text, latex_text, markdown_text
from .config import METHODS
from .published import published

Result = Any

_MEASURES = ("average_accuracy", "forgetting", "intransigence")
_SHOWN = ("head", "method", "lambda", "steps", "seed")


class Row(NamedTuple):
    """The runs that differ only in their seed."""

    label: str  # with the settings that tell it from rows of the same name
    runs: list[Result]

    @property
    def config(self) -> dict[str, Any]:
        return self.runs[0]["config"]

    def summary(self) -> list[tuple[float | None, float | None]]:
        """Mean and sample standard deviation of A, F and I, if every seed has them."""
        return [
            (None, None) if None in v else (fmean(v), stdev(v) if v[1:] else None)
            for v in zip(*map(_measures, self.runs))
        ]


def _measures(run: Result) -> tuple[Any, Any, Any]:
    accuracy, reference = run["accuracy"], run["reference"]
    return (
        average_accuracy(accuracy),
        forgetting(accuracy) if len(accuracy) > 1 else None,
        intransigence(accuracy, reference) if reference else None,
    )


def _order(run: Result) -> list[Any]:
    config = run["config"]
    method = list(METHODS).index(config["method"])
    place = [config["head"], config["exemplars"] > 0, method, config["exemplars"]]
    return [*place, config["lambda"] or 0, config["steps"], config["seed"]]


def _title(config: dict[str, Any], with_digest: bool) -> str:
    order = config["class_order_seed"]
    parts = [
        config["dataset"] + (f" ({config['data_sha256'][:8]})" if with_digest else ""),
        f"{config['tasks']} tasks",
        config["model"],
        f"{config['recipe']} recipe",
        "" if order is None else f"class order {order}",
        "validation split" if config["validation"] else "",
    ]
    return ", ".join(filter(None, parts))


def _rows(runs: Iterable[Result]) -> list[Row]:
    groups: dict[str, dict[int, Result]] = defaultdict(dict)
    for run in sorted(runs, key=_order):
        setting = json.dumps({**run["config"], "seed": None}, sort_keys=True)
        groups[setting][run["config"]["seed"]] = run  # a copied file counts once
    rows = [list(group.values()) for group in groups.values()]
    labelled = []
    for row in rows:
        name, config = row[0]["name"], row[0]["config"]
        namesakes = [other[0]["config"] for other in rows if other[0]["name"] == name]
        notes = [
            f"{key} {value}"
            for key, value in config.items()
            if key not in _SHOWN and any(other[key] != value for other in namesakes)
        ]
        labelled.append(Row(name + (f" ({', '.join(notes)})" if notes else ""), row))
    return labelled


def sections(results: Sequence[Result]) -> dict[str, list[Row]]:
    """A table, by title, for each combination of data, tasks, model and recipe."""
    digests = defaultdict(set)
    for run in results:
        digests[run["config"]["dataset"]].add(run["config"]["data_sha256"])
    grouped = defaultdict(list)
    for run in results:
        config = run["config"]
        grouped[_title(config, len(digests[config["dataset"]]) > 1)].append(run)
    return {title: _rows(grouped[title]) for title in sorted(grouped)}


def _spread(
    mean: float | None, deviation: float | None, scale: int, digits: int
) -> str:
    numbers = [n for n in (mean, deviation) if n is not None]
    return " ± ".join(f"{round(scale * n, digits) + 0:.{digits}f}" for n in numbers)


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    """The header and the rows, without the columns that are empty."""
    grid = [["Method", "λ", "Steps", "Seeds", "A (%)", "F", "I"]]
    grid[0] += ["Paper A", "Paper F", "Paper I"]
    for row in rows:
        config, (accuracy, *others) = row.config, row.summary()
        paper = published(config)
        grid.append(
            [
                row.label,
                "" if config["lambda"] is None else f"{config['lambda']:g}",
                str(config["steps"]),
                str(len(row.runs)),
                _spread(*accuracy, 100, 1),
                *(_spread(*measure, 1, 3) for measure in others),
                f"{paper[0]:.1f}" if paper else "",
                *(f"{paper[i]:g}" if paper else "" for i in (1, 2)),
            ]
        )
    return [list(line) for line in zip(*(c for c in zip(*grid) if any(c[1:])))]


def as_text(tables: dict[str, list[Row]]) -> str:
    """For a terminal."""
    blocks = []
    for title, rows in tables.items():
        grid = _cells(rows)
        first, *widths = (max(map(len, column)) for column in zip(*grid))
        lines = [
            "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
            for label, *cells in grid
        ]
        blocks.append("\n".join([title, *lines]))
    return "\n\n".join(blocks)


def as_markdown(tables: dict[str, list[Row]]) -> str:
    """A heading and a table for each section."""
    blocks = []
    for title, rows in tables.items():
        header, *body = ([markdown_text(c) for c in line] for line in _cells(rows))
        rule = ["---", *["---:"] * (len(header) - 1)]
        lines = (f"| {' | '.join(line)} |\n" for line in (header, rule, *body))
        blocks.append(f"### {markdown_text(title)}\n\n{''.join(lines)}")
    return "\n".join(blocks)


def as_latex(tables: dict[str, list[Row]]) -> str:
    """A ``table`` environment for each section. It needs no package."""
    lines = []
    for title, rows in tables.items():
        header, *body = (
            " & ".join(map(latex_text, line)).replace("±", r"$\pm$") + r" \\"
            for line in _cells(rows)
        )
        columns = "l" + "r" * header.count("&")
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{latex_text(title)}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\hline"]
        lines += [header.replace("λ", r"$\lambda$"), r"\hline", *body, r"\hline"]
        lines += [r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def _csv(records: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow({k: _csv_cell(value) for k, value in record.items()})
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    return csv_text(value) if isinstance(value, str) else value


def as_csv(tables: dict[str, list[Row]]) -> str:
    """A line for each row, with all its settings. Measures are fractions."""
    records = []
    for row in (row for rows in tables.values() for row in rows):
        record = {"name": row.runs[0]["name"], **row.config, "seeds": len(row.runs)}
        del record["seed"]
        a, f, i = published(row.config) or (None, None, None)
        paper = (a and a / 100, f, i)
        for name, (mean, deviation), figure in zip(_MEASURES, row.summary(), paper):
            record[name], record[f"{name}_std"] = mean, deviation
            record[f"{name}_published"] = figure
        records.append(record)
    return _csv(records)


def runs_csv(results: Iterable[Result]) -> str:
    """A line for each run."""
    return _csv(
        [
            {**run["config"], **dict(zip(_MEASURES, _measures(run)))}
            for run in sorted(results, key=_order)
        ]
    )
