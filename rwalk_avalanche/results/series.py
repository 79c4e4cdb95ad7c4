"""The lines of a figure: the seeds of each, its colour and marker, and the legend."""

from __future__ import annotations

import os
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from ..metrics.measures import Matrix, Score, as_scored
from .files import load_result
from .names import full_name


class Seed(NamedTuple):
    """One run."""

    accuracy: Matrix
    reference: Sequence[float | None]
    name: str = ""
    setting: Any = None  # runs are averaged only if this is equal
    method: str = ""  # decides the colour, if it is known


def _is_path(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike))


def _seed(source: Any, reference: Any) -> Seed:
    source = load_result(source) if _is_path(source) else source
    if not isinstance(source, Mapping):
        if not len(source):
            raise ValueError("the accuracy matrix is empty")
        known = as_scored(source).reference or []
        return Seed(source, known if reference is None else reference)
    config = source["config"]
    return Seed(
        source["accuracy"],
        (source["reference"] or []) if reference is None else reference,
        full_name(dict(source)),
        {key: value for key, value in config.items() if key != "seed"},
        config.get("method", ""),
    )


def _is_one_run(source: Any) -> bool:
    if _is_path(source):
        return True
    if isinstance(source, Mapping):
        return "format_version" in source
    return not any(
        _is_path(i) or isinstance(i, Mapping) or _has_rows(i) for i in source
    )


def _has_rows(item: Any) -> bool:
    """Tell whether it is a matrix, and not a row of one."""
    first = item[0] if hasattr(item, "__len__") and len(item) else None
    return isinstance(first, (list, tuple)) or getattr(first, "ndim", 0) > 0


def as_series(runs: Any, reference: Any = None) -> dict[str, list[Seed]]:
    """Group the runs to average, by legend entry."""
    series: dict[str, list[Seed]] = defaultdict(list)
    if isinstance(runs, Mapping) and not _is_one_run(runs):
        for name, given in runs.items():
            sources = [given] if _is_one_run(given) else given
            series[str(name)] = [_seed(source, reference) for source in sources]
    else:
        for source in [runs] if _is_one_run(runs) else runs:
            seed = _seed(source, reference)
            name, copies = seed.name, 1
            while series[name] and series[name][0].setting != seed.setting:
                copies += 1
                name = f"{seed.name} ({copies})"
            series[name].append(seed)
    for name, seeds in series.items():
        if len({len(seed.accuracy) for seed in seeds}) > 1:
            raise ValueError(
                f"the seeds of {name or 'the run'} have different numbers of tasks"
            )
    return series


def score_of(series: Mapping[str, Sequence[Seed]]) -> Score | None:
    """Give the one score that all the runs have, or None for accuracy."""
    scores = {
        as_scored(seed.accuracy).score for seeds in series.values() for seed in seeds
    }
    if len(scores) > 1:
        raise ValueError("the runs have different scores, which cannot share an axis")
    return next(iter(scores), None)


# From the palettes of Okabe and Ito, and of Paul Tol, made for colour-blind readers.
_COLOURS = {
    "vanilla": "#000000",
    "ewc": "#E69F00",
    "pi": "#009E73",
    "rwalk": "#0072B2",
    "builtin": "#D55E00",
    "icarl": "#CC79A7",
    "icarl-hb1": "#56B4E9",
    "lwf": "#999933",
    "er-ace": "#882255",
    "der++": "#332288",
    "gdumb": "#999999",
}
_BY_NAME = {
    **{key: key for key in _COLOURS},
    "ewc++": "ewc",
    "built-in rwalk": "builtin",
}
MARKERS = "osD^vPX*<>phd1234+x"
_LINES = ("-", "--", ":", "-.")
_LEGEND_ROWS, _LEGEND_WIDTH = 18, 48  # entries in a column, and characters in a line


def styles(series: Mapping[str, Sequence[Seed]]) -> list[dict[str, Any]]:
    """Choose one colour for each method, and a marker for each entry.

    Rows of one method, as in a sweep, get lighter shades and other lines.
    """
    names = [seeds[0].method or name.split(",")[0] for name, seeds in series.items()]
    methods = [
        _BY_NAME.get(re.sub("(-k)?(-h)?(-[sg])?$", "", n.lower()), n) for n in names
    ]
    spare = [c for method, c in _COLOURS.items() if method not in methods] or [
        "#777777"
    ]
    others = [method for method in dict.fromkeys(methods) if method not in _COLOURS]
    colours = {**_COLOURS, **{m: spare[i % len(spare)] for i, m in enumerate(others)}}
    totals, used, found = Counter(colours[m] for m in methods), Counter[str](), []
    for base, marker in zip((colours[method] for method in methods), cycle(MARKERS)):
        whiteness = 0.6 * used[base] / totals[base]
        colour = (1 - whiteness) * np.array(to_rgb(base)) + whiteness
        line = _LINES[used[base] % len(_LINES)]
        found.append({"color": tuple(colour), "marker": marker, "linestyle": line})
        used[base] += 1
    return found


def add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Put a legend beside the axes, and widen the figure for it.

    The parts between commas that all names share go once into its title.
    """
    if not any(names):
        return
    parts = [name.split(", ") for name in names]
    shared = [part for part in parts[0] if all(part in pieces for pieces in parts)]
    labels = [
        ", ".join(part for part in pieces if part not in shared) for pieces in parts
    ]
    if not all(labels) or any("(" in name for name in names):
        shared, labels = [], list(names)
    legend = figure.legend(
        handles,
        ["-"] * len(labels),  # matplotlib would drop one that starts with an underscore
        title=textwrap.fill(", ".join(shared), _LEGEND_WIDTH),
        loc="outside right upper",
        frameon=False,
        alignment="left",
        ncols=-(-len(labels) // _LEGEND_ROWS),
    )
    for text, label in zip(legend.get_texts(), labels):
        text.set_text(textwrap.fill(label, _LEGEND_WIDTH))
    for text in (legend.get_title(), *legend.get_texts()):
        text.set_parse_math(False)
    box, (width, height) = legend.get_window_extent(), figure.get_size_inches()
    figure.set_size_inches(
        width + box.width / figure.dpi, max(height, box.height / figure.dpi + 0.4)
    )
