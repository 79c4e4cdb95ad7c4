"""Tables as plain text, Markdown, LaTeX and CSV."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from .._base.files import csv_text, latex_text, markdown_text
from .columns import Cell, columns_of, note_on
from .files import Result
from .names import full_name, method_name, protocol, table_order
from .published import published
from .rows import MEASURES, TableRow, measures_of, verdicts

Tables = Mapping[str, Sequence[TableRow]]  # the rows of each, by its title
Names = Sequence[str] | None  # of the columns, or None for the default ones

_COSTS = "training_seconds", "carried_bytes", "steps_a_task"
_SPELT_OUT = {"λ": "Lambda", "α": "Alpha", "ε": "Eps"}
_LATEX_SIGNS = str.maketrans(
    {
        "±": r"$\pm$",
        "λ": r"$\lambda$",
        "α": r"$\alpha$",
        "ε": r"$\epsilon$",
        "†": r"$^\dagger$",
    }
)


class _Table(NamedTuple):
    """A frame of cells, whose index has the rows' names, and what goes under it."""

    cells: pd.DataFrame
    note: str

    @classmethod
    def of(
        cls, rows: Sequence[TableRow], names: Names, name_of: Callable[[Result], str]
    ) -> _Table:
        columns = columns_of(rows, names)
        index = [name_of(row.first) for row in rows]
        cells = pd.DataFrame({k: column.cells for k, column in columns.items()}, index)
        cells.columns = pd.Index([c.header for c in columns.values()], name="Method")
        return cls(cells, note_on(rows, columns))

    @property
    def note_with_bold(self) -> str:
        has_bold = self.cells.map(lambda cell: cell.is_bold).any(axis=None)
        return f"{self.note} Bold marks the best mean." if has_bold else self.note

    def lines(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """Give the header and each row. ``bold`` has ``%s`` where the text goes."""

        def write(cell: Cell) -> str:
            return bold % escape(cell.text) if cell.is_bold else escape(cell.text)

        body = self.cells.map(write).rename(index=escape).itertuples()
        return [["Method", *map(escape, self.cells.columns)], *map(list, body)]


def as_text(tables: Tables, columns: Names = None) -> str:
    """Write the tables for a terminal."""
    blocks = []
    for title, rows in tables.items():
        cells, note = _Table.of(rows, columns, full_name)
        text = cells.map(lambda cell: cell.text).rename(columns=_SPELT_OUT).to_string()
        blocks.append("\n".join([title, text, note]))
    return "\n\n".join(blocks)


def as_markdown(tables: Tables, columns: Names = None) -> str:
    """Write a heading, a table and its note for each section."""
    blocks = []
    for title, rows in tables.items():
        table = _Table.of(rows, columns, full_name)
        headers, *body = table.lines(markdown_text, "**%s**")
        alignment = ["---"] + ["---:"] * (len(headers) - 1)
        lines = (f"| {' | '.join(line)} |\n" for line in (headers, alignment, *body))
        note = table.note_with_bold.replace("*", r"\*")
        blocks.append(f"### {markdown_text(title)}\n\n{''.join(lines)}\n{note}\n")
    return "\n".join(blocks)


def _latex(text: str) -> str:
    return re.sub(r"^-(?=\d)", "$-$", latex_text(text).translate(_LATEX_SIGNS))


def as_latex(tables: Tables, columns: Names = None) -> str:
    """Write a ``table`` environment for each section, grouped by protocol."""
    text = [
        r"% Needs \usepackage{booktabs}. With graphicx, a wide table shrinks to fit."
    ]
    for title, rows in tables.items():
        table = _Table.of(rows, columns, method_name)
        headers, *body = table.lines(_latex, r"\textbf{%s}")
        caption = _latex(f"{title}. {table.note_with_bold}")
        text += [
            r"\begin{table}",
            r"\centering\small\providecommand{\resizebox}[3]{#3}",
            rf"\caption{{{caption}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(headers) - 1)}}}",
            r"\toprule",
            " & ".join(headers) + r" \\",
        ]
        group = None
        for row, line in zip(rows, body):
            if protocol(row.first) != group:
                group = protocol(row.first)
                heading = rf"\multicolumn{{{len(headers)}}}{{l}}{{\emph{{{group}}}}} \\"
                text += [r"\midrule", heading]
            # The braces keep a leading * from joining the line break before it.
            text.append("{}" + " & ".join(line) + r" \\")
        text += [r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""]
    return "\n".join(text)


def row_records(tables: Tables) -> list[dict[str, object]]:
    """List each row's name, settings and measures, as fractions."""
    records = []
    for rows in tables.values():
        for row, verdict in zip(rows, verdicts(rows, "average_accuracy")):
            record = {"name": row.first["name"], **row.config, "seeds": len(row.runs)}
            record.pop("seed", None)
            for key in MEASURES:
                record.update({key: row.mean(key), f"{key}_std": row.deviation(key)})
            in_paper = "average_accuracy", "forgetting", "intransigence"
            for key, figure in zip(in_paper, published(row.config) or [None] * 3):
                record[f"{key}_published"] = figure
            costs = {key: row.mean(key) for key in _COSTS}
            records.append(
                {**record, "p": verdict.p, **costs, **_how_trained(row.first)}
            )
    return records


def run_records(results: Iterable[Result]) -> list[dict[str, object]]:
    """List each run's settings and measures."""
    runs = sorted(results, key=lambda run: run["config"].get("seed", 0))
    return [
        {
            **run["config"],
            **measures_of(run),
            **{key: run[key] for key in _COSTS if key in run},
            **_how_trained(run),
        }
        for run in sorted(runs, key=table_order)
    ]


def _how_trained(run: Result) -> dict[str, object]:
    found = {"loss_mask": run["loss_mask"]} if "loss_mask" in run else {}
    if search := run.get("search"):
        found.update(trials=search["trials"], at_edge=" ".join(search["at_edge"]))
    return found


def as_csv(records: Sequence[Mapping[str, object]]) -> str:
    """Write a line for each record."""

    def write(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.6g}"
        return csv_text(value) if isinstance(value, str) else str(value)

    frame = pd.DataFrame(records, dtype=object).map(write, na_action="ignore")
    return frame.rename(columns=csv_text).to_csv(index=False, lineterminator="\n")
