"""Tables and figures from a folder of result files."""

from __future__ import annotations

import re
from dataclasses import fields
from pathlib import Path
from typing import Any, Sequence

from .. import load_result, plot_matrix, plot_measures, plot_plane, plot_tasks
from . import tables
from .config import METHODS, Config

_SETTINGS = {field.name for field in fields(Config)} - {"strength"} | {"lambda"}


def read_folder(folder: Path) -> tuple[list[Any], list[str]]:
    """The results in ``folder``, and a message for each file that cannot be used."""
    results, problems = [], []
    for path in sorted(folder.glob("[!.]*.json")):
        try:
            result = load_result(path)
            config = result["config"]
            if set(config) != _SETTINGS or config["method"] not in METHODS:
                raise ValueError(f"{path} is damaged: its config is not a known one")
            results.append(result)
        except (ValueError, OSError) as error:
            problems.append(str(error))
    return results, problems


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:100]


def write_report(results: Sequence[Any], out: Path) -> None:
    """Write the tables, and a folder of figures for each of them."""
    sections = tables.sections(results)
    distinct = [run for rows in sections.values() for row in rows for run in row.runs]
    out.mkdir(parents=True, exist_ok=True)
    for name, text in {
        "table.md": tables.as_markdown(sections),
        "table.csv": tables.as_csv(sections),
        "table.tex": tables.as_latex(sections),
        "runs.csv": tables.runs_csv(distinct),
    }.items():
        (out / name).write_text(text, encoding="utf-8")
    for number, (title, rows) in enumerate(sections.items(), 1):
        folder = out / f"{number}-{_slug(title)}"
        folder.mkdir(exist_ok=True)
        _draw(rows, folder)


def _draw(rows: Sequence[tables.Row], folder: Path) -> None:
    labels = [row.label for row in rows]
    named = {}
    for row in rows:
        extra = f", λ {row.config['lambda']}, {row.config['steps']} steps"
        named[row.label + (extra if labels.count(row.label) > 1 else "")] = row
    for head in sorted({row.config["head"] for row in rows}):
        chosen = {n: row for n, row in named.items() if row.config["head"] == head}
        series = {name: row.runs for name, row in chosen.items()}
        plot_measures(series).savefig(folder / f"measures-{head}.png")
        placed = {
            n: r.runs for n, r in chosen.items() if (None, None) not in r.summary()
        }
        if placed:
            plot_plane(placed).savefig(folder / f"plane-{head}.png")
    for number, (name, row) in enumerate(named.items(), 1):
        first = {**row.runs[0], "name": f"{name}, seed {row.config['seed']}"}
        plot_matrix(first).savefig(folder / f"matrix-{number}-{_slug(name)}.png")
        plot_tasks(first).savefig(folder / f"tasks-{number}-{_slug(name)}.png")
