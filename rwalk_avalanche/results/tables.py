"""Tables as plain text, Markdown, LaTeX and CSV."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..core.escaping import csv_text, latex_text, markdown_text
from .cells import Cell, Grid, grid
from .names import method_name
from .published import published
from .significance import verdicts
from .summary import COSTS, MEASURES, Run, TableRow, measures_of, table_order

Tables = Mapping[str, Sequence[TableRow]]

_LATEX_SIGNS = {
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    "α": r"$\alpha$",
    "ε": r"$\epsilon$",
    "†": r"$^\dagger$",
}


def _note_with_bold(table: Grid) -> str:
    if not any(cell.is_bold for line in table.lines for cell in line):
        return table.note
    return f"{table.note} Bold marks the best mean."


def as_text(tables: Tables) -> str:
    """For a terminal."""
    blocks = []
    for title, rows in tables.items():
        table, spelt = grid(rows), {"λ": "Lambda", "α": "Alpha", "ε": "Eps"}
        every_line = [[spelt.get(heading, heading) for heading in table.headers]]
        every_line += [[cell.text for cell in line] for line in table.lines]
        widths = [max(map(len, column)) for column in zip(*every_line)]
        text = (_aligned(line, widths) for line in every_line)
        blocks.append("\n".join([title, *text, table.note]))
    return "\n\n".join(blocks)


def _aligned(line: list[str], widths: list[int]) -> str:
    others = map(str.rjust, line[1:], widths[1:])
    return "  ".join([line[0].ljust(widths[0]), *others]).rstrip()


def as_markdown(tables: Tables) -> str:
    """A heading, a table and its note for each section."""
    blocks = []
    for title, rows in tables.items():
        table = grid(rows)
        headers, note = table.headers, _note_with_bold(table).replace("*", r"\*")
        cells = [[*map(markdown_text, headers)], ["---", *["---:"] * len(headers[1:])]]
        cells += [[*map(_markdown_cell, line)] for line in table.lines]
        body = "".join(f"| {' | '.join(line)} |\n" for line in cells)
        blocks.append(f"### {markdown_text(title)}\n\n{body}\n{note}\n")
    return "\n".join(blocks)


def _markdown_cell(cell: Cell) -> str:
    return (
        f"**{markdown_text(cell.text)}**" if cell.is_bold else markdown_text(cell.text)
    )


def _latex(text: str) -> str:
    return "".join(_LATEX_SIGNS.get(sign, sign) for sign in latex_text(text))


def _latex_cell(cell: Cell) -> str:
    text = re.sub(r"^-(?=\d)", "$-$", _latex(cell.text))
    return rf"\textbf{{{text}}}" if cell.is_bold else text


def as_latex(tables: Tables) -> str:
    """A ``table`` environment for each section."""
    text = [
        r"% Needs \usepackage{booktabs}. With graphicx, a wide table shrinks to fit."
    ]
    for title, rows in tables.items():
        headers, groups, _ = table = grid(rows, method_name)
        caption = _latex(f"{title}. {_note_with_bold(table)}")
        text += [
            r"\begin{table}",
            r"\centering\small\providecommand{\resizebox}[3]{#3}",
            rf"\caption{{{caption}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * len(headers[1:])}}}",
            r"\toprule",
            " & ".join(map(_latex, headers)) + r" \\",
        ]
        for name, lines in groups.items():
            text += [
                r"\midrule",
                rf"\multicolumn{{{len(headers)}}}{{l}}{{\emph{{{name}}}}} \\",
            ]
            # The braces keep a leading * from joining the line break before it.
            text += [
                "{}" + " & ".join(map(_latex_cell, line)) + r" \\" for line in lines
            ]
        text += [r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""]
    return "\n".join(text)


def row_records(tables: Tables) -> list[dict[str, Any]]:
    """Each row's name, settings and measures, as fractions."""
    records = []
    tested = (zip(rows, verdicts(rows, MEASURES[0])) for rows in tables.values())
    for row, verdict in (pair for pairs in tested for pair in pairs):
        record = {"name": row.runs[0]["name"], **row.config, "seeds": len(row.runs)}
        record.pop("seed", None)
        a, f, i = published(row.config) or (None, None, None)
        for name, mean, deviation, figure in zip(
            MEASURES, row.means, row.deviations, (a, f, i)
        ):
            record.update(
                {name: mean, f"{name}_std": deviation, f"{name}_published": figure}
            )
        costs = {key: row.mean_of(key) for key in COSTS}
        records.append({**record, "p": verdict.p, **costs, **_how_trained(row.runs[0])})
    return records


def run_records(results: Iterable[Run]) -> list[dict[str, Any]]:
    """Each run's settings and measures."""
    runs = sorted(
        results, key=lambda run: [*table_order(run), run["config"].get("seed", 0)]
    )
    return [
        {
            **run["config"],
            **measures_of(run),
            **{key: run[key] for key in COSTS if key in run},
            **_how_trained(run),
        }
        for run in runs
    ]


def _how_trained(run: Run) -> dict[str, Any]:
    found = {"loss_mask": run["loss_mask"]} if "loss_mask" in run else {}
    if search := run.get("search"):
        found.update(trials=search["trials"], at_edge=" ".join(search["at_edge"]))
    return found


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """A line for each record. Settings that only some have come last."""
    shortest = min(records, key=len)
    columns = list(
        dict.fromkeys(key for record in (shortest, *records) for key in record)
    )
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(csv_text, columns))
    writer.writerows(
        [_csv_cell(record.get(key)) for key in columns] for record in records
    )
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    return csv_text(value) if isinstance(value, str) else value
