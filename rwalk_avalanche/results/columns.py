"""A table's columns and its note, as text, whatever the format."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from .files import Result, Settings
from .names import (
    full_name,
    header,
    is_runners,
    method_name,
    protocol,
    revision_of,
    setting_text,
)
from .published import published
from .rows import LEVEL, MEASURES, TableRow, verdicts

_EDGE_MARK, _LEVEL_MARK = "*", "†"
_MASKS = {"task": "to the task", "seen": "to classes seen", "none": "no"}
_NAME_ENDINGS = {
    "-K": "the Kronecker-factored Fisher",
    "-H": "a solved head",
    "-S": "replay of stored samples",
    "-G": "replay from Gaussians",
}
# Settings that a table's title, a row's name or a column of its own already gives.
_SHOWN_ELSEWHERE = {
    *("dataset", "data_sha256", "tasks", "model", "recipe", "class_order_seed"),
    *("validation", "stream", "method", "head", "seed", "gaussians", "solved_head"),
}
# Of the runner's settings, the others differ only because the methods do.
_RUNNERS_BUDGETS = {"lr", "optimizer", "batch_size", "steps", "augment", "schedule"}

Rows = Sequence[TableRow]


class Cell(NamedTuple):
    """``is_bold`` marks the best mean of a measure."""

    text: str
    is_bold: bool = False


class Column(NamedTuple):
    """A heading, and a cell for each row."""

    header: str
    cells: list[Cell]


def _percent(fraction: float) -> str:
    return f"{round(100 * fraction, 1) + 0:.1f}"  # adding 0 turns −0 into 0


def _three_digits(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _plain(heading: str, text_of: Callable[[TableRow], str], rows: Rows) -> Column:
    return Column(heading, [Cell(text_of(row)) for row in rows])


def _setting(key: str, row: TableRow) -> str:
    value = row.config.get(key)
    if key == "exemplars" and not value:
        return ""
    is_at_edge = key in row.search.get("at_edge", ())
    return setting_text(value) + (_EDGE_MARK if is_at_edge else "")


def _steps(row: TableRow) -> str:
    """Give the steps that were counted, or else those that the settings name."""
    counted = row.mean("steps_a_task")
    return (
        _setting("steps", row) if math.isnan(counted) else f"{round(counted, 1):.10g}"
    )


def _measure(key: str, rows: Rows) -> Column:
    measure, has_own_score = MEASURES[key], rows[0].score is not None
    write = "{:.4g}".format if has_own_score else _percent
    cells = []
    for row, verdict in zip(rows, verdicts(rows, key)):
        numbers = row.mean(key), row.deviation(key)
        text = " ± ".join(write(n) for n in numbers if not math.isnan(n))
        cells.append(
            Cell(text + _LEVEL_MARK if verdict.is_level else text, verdict.is_best)
        )
    unit = " (%)" if measure.is_score else " (points)"
    return Column(measure.symbol + ("" if has_own_score else unit), cells)


def _p_values(rows: Rows) -> Column:
    tested = verdicts(rows, "average_accuracy")
    has_tests = any(not math.isnan(verdict.p) for verdict in tested)
    texts = []
    for p, is_best in tested:
        if math.isnan(p):
            texts.append("best" if is_best and has_tests else "")
        else:
            texts.append("<0.001" if p < 0.001 else f"{p:.3f}")
    return Column("p", [Cell(text) for text in texts])


# Any other name is that of a setting.
_COLUMNS: dict[str, Callable[[Rows], Column]] = {
    "steps": partial(_plain, "Steps a task", _steps),
    "loss_mask": partial(
        _plain,
        "Loss masked",
        lambda row: _MASKS.get(row.first.get("loss_mask", ""), ""),
    ),
    "trials": partial(_plain, "Trials", lambda row: str(row.search.get("trials", ""))),
    "seeds": partial(_plain, "Seeds", lambda row: str(len(row.runs))),
    **{key: partial(_measure, key) for key in MEASURES},
    "p": _p_values,
    "training_seconds": partial(
        _plain, "Training (s)", lambda row: _three_digits(row.mean("training_seconds"))
    ),
    "carried_bytes": partial(
        _plain,
        "Carried (MB)",
        lambda row: _three_digits(row.mean("carried_bytes") / 1e6),
    ),
    "published": partial(
        _plain,
        "Paper A / F / I",
        lambda row: " / ".join(map(_percent, published(row.config) or ())),
    ),
}
_DEFAULT_OUTCOMES = [
    *("seeds", "average_accuracy", "average_incremental_accuracy", "forgetting"),
    *("intransigence", "p", "published"),
]


def check_columns(names: Sequence[str] | None, configs: Iterable[Settings]) -> None:
    """Refuse a name that is neither a known column nor a setting of any run."""
    if isinstance(names, str):
        raise ValueError(f"columns must be a list of names, got {names!r}")
    settings = {key for config in configs for key in config}
    for name in names or ():
        if name not in _COLUMNS and name not in settings:
            raise ValueError(
                f"there is no column {name!r}: choose settings of the runs, or of "
                f"{', '.join(_COLUMNS)}"
            )


def settings_that_vary(rows: Rows) -> list[str]:
    """Name the settings that are not the same in all of the rows."""
    keys = dict.fromkeys(key for row in rows for key in row.config)
    return [
        key
        for key in keys
        if key not in _SHOWN_ELSEWHERE
        and len({repr(row.config.get(key)) for row in rows}) > 1
    ]


def _grouped(rows: Rows, key: Callable[[Result], str]) -> list[list[TableRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row.first)].append(row)
    return list(groups.values())


def _texts(name: str, rows: Rows) -> set[str]:
    return {cell.text for cell in _COLUMNS[name](rows).cells} - {""}


def _default_columns(rows: Rows) -> list[str]:
    """Choose λ, what was searched, what is unequal between rows, and the measures."""
    names = ["lambda", *(key for row in rows for key in row.search.get("searched", ()))]
    for namesakes in _grouped(rows, full_name):
        names += settings_that_vary(namesakes)
    for rivals in _grouped(rows, protocol):
        unequal = settings_that_vary(rivals)
        if all(is_runners(row.first) for row in rivals):
            unequal = [key for key in unequal if key in _RUNNERS_BUDGETS]
            if len({row.config["exemplars"] for row in rivals}) > 1:
                unequal.append("exemplars")
        names += unequal
        # Trained on all outputs and tested among a few, a method may score chance.
        if rivals[0].config.get("head") == "multi" and "no" in _texts(
            "loss_mask", rivals
        ):
            names.append("loss_mask")
    names += [name for name in ("steps", "trials") if len(_texts(name, rows)) > 1]
    return list(dict.fromkeys([*names, *_DEFAULT_OUTCOMES]))


def columns_of(rows: Rows, names: Sequence[str] | None) -> dict[str, Column]:
    """Make these columns, or the default ones, and leave out any that is empty."""
    columns = {}
    for name in _default_columns(rows) if names is None else names:
        make = _COLUMNS.get(name) or partial(
            _plain, header(name), partial(_setting, name)
        )
        column = make(rows)
        if any(cell.text for cell in column.cells):
            columns[name] = column
    return columns


def note_on(rows: Rows, columns: dict[str, Column]) -> str:
    """Explain the symbols and marks of a table, and warn of runs that are outdated."""
    texts = [cell.text for column in columns.values() for cell in column.cells]
    runs = [run for row in rows for run in row.runs]
    sentences = []
    if shown := [MEASURES[name] for name in columns if name in MEASURES]:
        meanings = "; ".join(f"{m.symbol}: {m.meaning}" for m in shown)
        sentences.append(
            meanings.replace("accuracy", "score" if rows[0].score else "accuracy") + "."
        )
    if any("±" in text for text in texts):
        sentences.append("± is the standard deviation over seeds.")
    if "p" in columns:
        sentences.append(
            f"p: paired t-test of A against the best row of the same protocol, with "
            f"Holm's correction for all pairs; below {LEVEL}, the gap is real."
        )
    if any(text.endswith(_LEVEL_MARK) for text in texts):
        sentences.append(f"{_LEVEL_MARK} cannot be told from the best on these seeds.")
    if any(key in columns for row in rows for key in row.search.get("at_edge", ())):
        sentences.append(f"{_EDGE_MARK} was chosen at the edge of its range.")
    for name, sentence in {
        "steps": "Each row trained {} steps a task.",
        "trials": "Each search had {} trials.",
    }.items():
        values = {cell.text for cell in _COLUMNS[name](rows).cells}
        if name not in columns and len(values) == 1 and "" not in values:
            sentences.append(sentence.format(*values))
    names = [method_name(run) for run in runs if is_runners(run)]
    for ending, meaning in _NAME_ENDINGS.items():
        if any(ending in name for name in names):
            sentences.append(f"{ending} marks {meaning}.")
    return " ".join([*sentences, *_warnings([r for r in runs if is_runners(r)])])


def _warnings(runners_runs: Sequence[Result]) -> list[str]:
    sentences = []
    if any(
        run["reference_config"][key] != run["config"][key]
        for run in runners_runs
        if run.get("reference_config")
        for key in ("steps", "augment")
    ):
        sentences.append(
            "Some references had other steps or augmentation than their method, so "
            "that I is wrong: run those rows again to correct it."
        )
    outdated = dict.fromkeys(
        full_name(run)
        for run in runners_runs
        if run["config"].get("revision") != revision_of(run["config"])
    )
    if outdated:
        sentences.append(
            f"These rows predate a correction, and should be run again: "
            f"{'; '.join(outdated)}."
        )
    return sentences
