"""Tables as plain text, Markdown, LaTeX and CSV."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ..core.escaping import csv_text, latex_text, markdown_text
from .names import full_name, header, is_runners, method_name, protocol, revision_of
from .published import published
from .summary import (
    MEASURES,
    Run,
    TableRow,
    differing_settings,
    measures_of,
    table_order,
)

Tables = Mapping[str, Sequence[TableRow]]

_MEASURE_HEADERS = ["A (%)", "F (points)", "I (points)"]
_LATEX_SIGNS = {"±": r"$\pm$", "λ": r"$\lambda$", "α": r"$\alpha$", "ε": r"$\epsilon$"}


class _Grid(NamedTuple):
    """A table's text, without its empty columns."""

    headers: list[str]
    groups: dict[str, list[list[str]]]  # the lines of each protocol
    note: str


def setting_text(value: Any) -> str:
    """A setting as a cell."""
    if isinstance(value, float):
        short = f"{value:g}"
        return short if float(short) == value else repr(value)
    return "" if value is None else str(value)


def _percent(*fractions: float) -> str:
    known = (fraction for fraction in fractions if not math.isnan(fraction))
    return " ± ".join(f"{round(100 * fraction, 1) + 0:.1f}" for fraction in known)


def _as_it_is(*values: float) -> str:
    return " ± ".join(f"{value + 0:.4g}" for value in values if not math.isnan(value))


def _line(row: TableRow, settings: list[str], name: Callable[[Run], str]) -> list[str]:
    values = {**row.config, "exemplars": row.config.get("exemplars") or None}
    return [
        name(row.runs[0]),
        *(setting_text(values.get(key)) for key in settings),
        str(len(row.runs)),
        *map(_as_it_is if row.score else _percent, row.means, row.deviations),
        " / ".join(map(_percent, published(row.config) or ())),
    ]


def _grid(rows: Sequence[TableRow], name: Callable[[Run], str] = full_name) -> _Grid:
    settings = differing_settings(rows)
    headers = ["Method", *map(header, settings), "Seeds"]
    headers += [h[0] if rows[0].score else h for h in _MEASURE_HEADERS]
    lines = [_line(row, settings, name) for row in rows]
    filled = [any(column) for column in zip(*lines)]
    headers, *lines = (
        [cell for cell, keep in zip(line, filled) if keep]
        for line in ([*headers, "Paper A / F / I"], *lines)
    )
    by_protocol = groupby(zip(rows, lines), lambda pair: protocol(pair[0].runs[0]))
    groups = {key: [line for _, line in pairs] for key, pairs in by_protocol}
    return _Grid(headers, groups, _note(rows, headers))


def _note(rows: Sequence[TableRow], headers: list[str]) -> str:
    meanings = "average accuracy", "forgetting", "intransigence"
    shown = [f"{h[0]}: {m}" for h, m in zip(_MEASURE_HEADERS, meanings) if h in headers]
    sentences = [f"{'; '.join(shown)}, after the last task."]
    if any(len(row.runs) > 1 for row in rows):
        sentences.append("± is the standard deviation over seeds.")
    names = [method_name(row.runs[0]) for row in rows if is_runners(row.runs[0])]
    if any("-K" in name for name in names):
        sentences.append("-K marks the Kronecker-factored Fisher.")
    if any(name.endswith("-S") for name in names):
        sentences.append("-S marks a method that replays stored samples.")
    if any(name.endswith("-G") for name in names):
        sentences.append("-G marks one that replays draws from Gaussians.")
    if any(_has_unequal_reference(run) for row in rows for run in row.runs):
        sentences.append(
            "Some references had other steps or augmentation than their method, so "
            "that I is wrong: run those rows again to correct it."
        )
    if outdated := [
        full_name(row.runs[0]) for row in rows if _is_outdated(row.runs[0])
    ]:
        sentences.append(
            f"These rows predate a correction, and should be run again: "
            f"{'; '.join(dict.fromkeys(outdated))}."
        )
    return " ".join(sentences)


def _is_outdated(run: Run) -> bool:
    config = run["config"]
    return is_runners(run) and config.get("revision") != revision_of(config)


def _has_unequal_reference(run: Run) -> bool:
    joint = run.get("reference_config") or {}
    return (
        is_runners(run)
        and bool(joint)
        and any(joint.get(k) != run["config"].get(k) for k in ("steps", "augment"))
    )


def as_text(tables: Tables) -> str:
    """For a terminal."""
    blocks = []
    for title, rows in tables.items():
        headers, groups, note = _grid(rows)
        headers = [{"λ": "Lambda", "α": "Alpha", "ε": "Eps"}.get(h, h) for h in headers]
        every_line = [headers, *(line for lines in groups.values() for line in lines)]
        widths = [max(map(len, column)) for column in zip(*every_line)]
        text = (_aligned(line, widths) for line in every_line)
        blocks.append("\n".join([title, *text, note]))
    return "\n\n".join(blocks)


def _aligned(line: list[str], widths: list[int]) -> str:
    others = map(str.rjust, line[1:], widths[1:])
    return "  ".join([line[0].ljust(widths[0]), *others]).rstrip()


def as_markdown(tables: Tables) -> str:
    """A heading, a table and its note for each section."""
    blocks = []
    for title, rows in tables.items():
        headers, groups, note = _grid(rows)
        cells = [[*map(markdown_text, headers)], ["---", *["---:"] * len(headers[1:])]]
        for lines in groups.values():
            cells += [[*map(markdown_text, line)] for line in lines]
        body = "".join(f"| {' | '.join(line)} |\n" for line in cells)
        blocks.append(f"### {markdown_text(title)}\n\n{body}\n{note}\n")
    return "\n".join(blocks)


def _latex(text: str) -> str:
    return "".join(_LATEX_SIGNS.get(sign, sign) for sign in latex_text(text))


def _with_best_in_bold(headers: list[str], lines: list[list[str]]) -> list[list[str]]:
    cells = [[*map(_latex, line)] for line in lines]
    for name, best in zip(_MEASURE_HEADERS, (max, min, min)):
        if name not in headers:
            continue
        column = headers.index(name)
        means = {
            i: float(line[column].split()[0])
            for i, line in enumerate(lines)
            if line[column]
        }
        winner = best(means.values()) if len(means) > 1 else None
        for i, mean in means.items():
            cell = cells[i][column].replace("-", "$-$")
            cells[i][column] = rf"\textbf{{{cell}}}" if mean == winner else cell
    return cells


def as_latex(tables: Tables) -> str:
    """A ``table`` environment for each section."""
    text = [
        r"% Needs \usepackage{booktabs}. With graphicx, a wide table shrinks to fit."
    ]
    for title, rows in tables.items():
        headers, groups, note = _grid(rows, method_name)
        caption = _latex(f"{title}. {note} The best of each group is in bold.")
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
                "{}" + " & ".join(line) + r" \\"
                for line in _with_best_in_bold(headers, lines)
            ]
        text += [r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""]
    return "\n".join(text)


def row_records(tables: Tables) -> list[dict[str, Any]]:
    """Each row's name, settings and measures, as fractions."""
    records = []
    for row in (row for rows in tables.values() for row in rows):
        record = {"name": row.runs[0]["name"], **row.config, "seeds": len(row.runs)}
        record.pop("seed", None)
        a, f, i = published(row.config) or (None, None, None)
        for name, mean, deviation, figure in zip(
            MEASURES, row.means, row.deviations, (a, f, i)
        ):
            record.update(
                {name: mean, f"{name}_std": deviation, f"{name}_published": figure}
            )
        records.append(record)
    return records


def run_records(results: Iterable[Run]) -> list[dict[str, Any]]:
    """Each run's settings and measures."""
    runs = sorted(
        results, key=lambda run: [*table_order(run), run["config"].get("seed", 0)]
    )
    return [{**run["config"], **measures_of(run)} for run in runs]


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
