"""The text of a table's cells and of its note, whatever the format."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from .names import full_name, header, is_runners, method_name, protocol, revision_of
from .published import published
from .significance import LEVEL, Verdict, verdicts
from .summary import MEASURES, Run, TableRow, differing_settings

# Settings that are one budget in two units share a column.
_BUDGETS = {
    "Training a task": {"steps": "steps", "epochs": "epochs"},
    "Stored samples": {"exemplars": "a class", "memory": "in all"},
}
_MASKS = {"task": "to the task", "seen": "to classes seen", "none": "no"}
_EDGE_MARK, _LEVEL_MARK = "*", "†"


class Cell(NamedTuple):
    """``is_bold`` marks the best mean of a measure."""

    text: str
    is_bold: bool = False


class Grid(NamedTuple):
    """A table's text, without its empty columns."""

    headers: list[str]
    groups: dict[str, list[list[Cell]]]  # the lines of each protocol
    note: str

    @property
    def lines(self) -> list[list[Cell]]:
        return [line for lines in self.groups.values() for line in lines]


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


def _three_digits(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _measure_cell(text: str, verdict: Verdict) -> Cell:
    return Cell(text + _LEVEL_MARK if verdict.is_level else text, verdict.is_best)


def _p_text(verdict: Verdict, has_tests: bool) -> str:
    if math.isnan(verdict.p):
        return "best" if verdict.is_best and has_tests else ""
    return "<0.001" if verdict.p < 0.001 else f"{verdict.p:.3f}"


def _setting(row: TableRow, key: str) -> str:
    value = row.config.get(key)
    text = setting_text(None if (key, value) == ("exemplars", 0) else value)
    return text + _EDGE_MARK * (key in row.search.get("at_edge", ()))


def _setting_columns(rows: Sequence[TableRow]) -> list[tuple[str, list[str]]]:
    columns = {k: [_setting(row, k) for row in rows] for k in differing_settings(rows)}
    named = {key: (header(key), texts) for key, texts in columns.items()}
    for name, units in _BUDGETS.items():
        if units.keys() <= columns.keys():
            parts = (
                [t and f"{t} {unit}" for t in columns[k]] for k, unit in units.items()
            )
            first, second = units
            named[first] = name, [", ".join(filter(None, own)) for own in zip(*parts)]
            del named[second]
    return list(named.values())


def grid(rows: Sequence[TableRow], name: Callable[[Run], str] = full_name) -> Grid:
    """One table."""
    tested = [verdicts(rows, measure) for measure in MEASURES]
    has_tests = any(not math.isnan(verdict.p) for verdict in tested[0])
    show = _as_it_is if rows[0].score else _percent
    units = ["", "", ""] if rows[0].score else [" (%)", " (points)", " (points)"]
    masks = [_MASKS.get(row.runs[0].get("loss_mask", ""), "") for row in rows]
    before = [
        ("Method", [name(row.runs[0]) for row in rows]),
        *_setting_columns(rows),
        ("Loss masked", masks),
        ("Trials", [str(row.search.get("trials", "")) for row in rows]),
        ("Seeds", [str(len(row.runs)) for row in rows]),
    ]
    after = [
        ("p", [_p_text(verdict, has_tests) for verdict in tested[0]]),
        (
            "Training (s)",
            [_three_digits(row.mean_of("training_seconds")) for row in rows],
        ),
        (
            "Carried (MB)",
            [_three_digits(row.mean_of("carried_bytes") / 1e6) for row in rows],
        ),
        (
            "Paper A / F / I",
            [" / ".join(map(_percent, published(r.config) or ())) for r in rows],
        ),
    ]
    columns = [(heading, [*map(Cell, texts)]) for heading, texts in before]
    for place, (letter, unit, own) in enumerate(zip("AFI", units, tested)):
        texts = (show(row.means[place], row.deviations[place]) for row in rows)
        columns.append((letter + unit, [*map(_measure_cell, texts, own)]))
    columns += [(heading, [*map(Cell, texts)]) for heading, texts in after]
    columns = [column for column in columns if any(cell.text for cell in column[1])]
    headers, lines = [h for h, _ in columns], zip(*(cells for _, cells in columns))
    by_protocol = groupby(zip(rows, lines), lambda pair: protocol(pair[0].runs[0]))
    groups = {key: [list(line) for _, line in pairs] for key, pairs in by_protocol}
    has_level = any(verdict.is_level for column in tested for verdict in column)
    return Grid(headers, groups, _note(rows, headers, has_level))


def _note(rows: Sequence[TableRow], headers: list[str], has_level: bool) -> str:
    first = "average score" if rows[0].score else "average accuracy"
    meanings = zip(
        (first, "forgetting", "intransigence"), "AFI", zip(*(r.means for r in rows))
    )
    shown = [f"{h}: {m}" for m, h, own in meanings if not all(map(math.isnan, own))]
    runs = [run for row in rows for run in row.runs]
    names = [method_name(run) for run in runs if is_runners(run)]
    outdated = dict.fromkeys(full_name(run) for run in runs if _is_outdated(run))
    sentences = {
        f"{'; '.join(shown)}, after the last task.": True,
        "± is the standard deviation over seeds.": len(runs) > len(rows),
        (
            f"p: paired t-test of A against the best row of the same protocol, with "
            f"Holm's correction for all pairs; below {LEVEL}, the gap is real."
        ): "p"
        in headers,
        f"{_LEVEL_MARK} cannot be told from the best on these seeds.": has_level,
        f"{_EDGE_MARK} was chosen at the edge of its range.": any(
            row.search.get("at_edge") for row in rows
        ),
        "-K marks the Kronecker-factored Fisher.": any("-K" in own for own in names),
        "-H marks a solved head.": any("-H" in name for name in names),
        "-S marks a method that replays stored samples.": any(
            own.endswith("-S") for own in names
        ),
        "-G marks one that replays draws from Gaussians.": any(
            own.endswith("-G") for own in names
        ),
        (
            "Some references had other steps or augmentation than their method, so "
            "that I is wrong: run those rows again to correct it."
        ): any(map(_has_unequal_reference, runs)),
        (
            f"These rows predate a correction, and should be run again: "
            f"{'; '.join(outdated)}."
        ): outdated,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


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
