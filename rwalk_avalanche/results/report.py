"""A folder of tables and figures."""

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

from .._atomic import atomic_write
from . import tables
from .cells import setting_text
from .files import slug
from .names import full_name
from .plots import plot_matrix, plot_measures, plot_plane, plot_tasks
from .summary import Run, TableRow, differing_settings, sections

_FIGURE = re.compile(
    r"\d+-[^/]*/(measures|plane|(matrix|tasks)-\d+)(-[^/]*)?\.(png|pdf)"
)
_MOST_ROWS_DRAWN = 100  # in one table; a larger sweep is for pandas


def write_report(results: Sequence[Run], out: Path) -> None:
    """Write the tables, and a folder of figures for each, over an older report."""
    found = sections(results)
    distinct = [run for rows in found.values() for row in rows for run in row.runs]
    for name, text in {
        "table.md": tables.as_markdown(found),
        "table.csv": tables.as_csv(tables.row_records(found)),
        "table.tex": tables.as_latex(found),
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


def labelled(rows: Sequence[TableRow]) -> dict[str, TableRow]:
    """Each row by its name, with the settings that tell it from its namesakes."""
    namesakes = defaultdict(list)
    for row in rows:
        namesakes[full_name(row.runs[0])].append(row)
    labels = {}
    for name, group in namesakes.items():
        keys = differing_settings(group)
        keys = [
            key for key in keys if len({repr(r.config.get(key)) for r in group}) > 1
        ]
        for row in group:
            notes = (
                f"{'λ' if k == 'lambda' else k} "
                f"{setting_text(row.config.get(k)) or 'none'}"
                for k in keys
            )
            labels[", ".join([name, *notes])] = row
    return labels


def save_figure(figure: Figure, folder: Path, name: str) -> None:
    """As PNG, and as PDF with fonts that publishers accept."""
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{name}.png", dpi=130)
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})


def _draw(rows: Sequence[TableRow], folder: Path) -> None:
    named = labelled(rows)
    for head in {row.config.get("head") for row in rows}:
        chosen = {n: row for n, row in named.items() if row.config.get("head") == head}
        suffix = f"-{slug(head)}" if head else ""
        series = {name: row.runs for name, row in chosen.items()}
        save_figure(plot_measures(series), folder, f"measures{suffix}")
        placed = {
            n: r.runs for n, r in chosen.items() if not any(map(math.isnan, r.means))
        }
        if placed:
            save_figure(plot_plane(placed), folder, f"plane{suffix}")
    for number, (name, row) in enumerate(named.items(), 1):
        runs = {name: row.runs}
        save_figure(plot_matrix(runs), folder, f"matrix-{number}-{slug(name)}")
        save_figure(plot_tasks(runs), folder, f"tasks-{number}-{slug(name)}")
