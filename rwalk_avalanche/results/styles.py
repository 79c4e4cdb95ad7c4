"""Colours, markers and legends."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from .series import Seed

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
    """One colour for a method, and a marker of its own for each entry.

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
    """A legend beside the axes, for which the figure grows.

    The parts between commas that all names share go once into its title.
    """
    if not any(names):
        return
    parts = [name.split(", ") for name in names]
    shared = [part for part in parts[0] if all(part in own for own in parts)]
    labels = [", ".join(part for part in own if part not in shared) for own in parts]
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
