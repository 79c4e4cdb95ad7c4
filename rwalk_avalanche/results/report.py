"""A folder of tables, and of the figures that compare methods."""

from __future__ import annotations

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .._base.files import atomic_write
from . import tables
from .columns import settings_that_vary
from .files import Result, slug
from .names import full_name, setting_text
from .plots import plot_measures, plot_plane
from .rows import TableRow, sections

# What any release's report has drawn, and so a new one may remove.
_FIGURE = re.compile(
    r"\d+-[^/]*/(measures|plane|(matrix|tasks)-\d+)(-[^/]*)?\.(png|pdf)"
)
_MOST_ROWS_DRAWN = 100  # in one table; a larger sweep is for pandas


def write_report(results: Sequence[Result], out: Path, columns: tables.Names) -> None:
    """Write the tables, and a folder of figures for each, over an older report."""
    found = sections(results)
    distinct = [run for rows in found.values() for row in rows for run in row.runs]
    for name, text in {
        "table.md": tables.as_markdown(found, columns),
        "table.tex": tables.as_latex(found, columns),
        "table.csv": tables.as_csv(tables.row_records(found)),
        "runs.csv": tables.as_csv(tables.run_records(distinct)),
    }.items():
        with atomic_write(out / name) as file:
            file.write(text.encode())
    _remove_old_figures(out)
    for number, (title, rows) in enumerate(found.items(), 1):
        if len(rows) <= _MOST_ROWS_DRAWN:
            _draw(rows, out / f"{number}-{slug(title)}")
        else:
            message = f"no figures for {title}: it has over {_MOST_ROWS_DRAWN} rows"
            warnings.warn(message, stacklevel=1)


def _remove_old_figures(out: Path) -> None:
    for path in list(out.glob("*/*")):
        if _FIGURE.fullmatch(path.relative_to(out).as_posix()):
            path.unlink()
            with suppress(OSError):  # it holds other files
                path.parent.rmdir()


def labelled(rows: Sequence[TableRow]) -> dict[str, list[Result]]:
    """Give each row's runs, by its name and what tells it from its namesakes."""
    labels = {}
    for row in rows:
        name = full_name(row.first)
        namesakes = [other for other in rows if full_name(other.first) == name]
        for key in settings_that_vary(namesakes):
            value = setting_text(row.config.get(key)) or "none"
            name += f", {'λ' if key == 'lambda' else key} {value}"
        labels[name] = row.runs
    return labels


def save_figure(figure: Figure, folder: Path, name: str) -> None:
    """Save it as PNG, and as PDF with fonts that publishers accept."""
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{name}.png", dpi=130)
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})


def _draw(rows: Sequence[TableRow], folder: Path) -> None:
    by_head = defaultdict(list)
    for row in rows:
        by_head[row.config.get("head")].append(row)
    for head, group in by_head.items():
        suffix = f"-{slug(head)}" if head else ""
        save_figure(plot_measures(labelled(group)), folder, f"measures{suffix}")
        placed = [
            row
            for row in group
            if not math.isnan(row.mean("forgetting") + row.mean("intransigence"))
        ]
        if placed:
            save_figure(plot_plane(labelled(placed)), folder, f"plane{suffix}")
