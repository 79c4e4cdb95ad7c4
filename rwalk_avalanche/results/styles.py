"""Colours, markers and legends."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from .names import METHODS, PROTOCOLS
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
_BY_NAME = {**{name.lower(): key for key, name in METHODS.items()}, "ewc++": "ewc"}
_MARKERS = dict(zip(PROTOCOLS, "^vosoP"))
_LINES = ("-", "--", ":", "-.")
_LEGEND_ROWS, _LEGEND_WIDTH = 18, 48  # entries in a column, and characters in a line


def styles(series: Mapping[str, Sequence[Seed]]) -> list[dict[str, Any]]:
    """One colour for a method and one marker for a protocol.

    Rows that share both, as in a sweep, get lighter shades and other lines.
    """
    names = [seeds[0].method or name.split(",")[0] for name, seeds in series.items()]
    methods = [_BY_NAME.get(re.sub("-[sg]$", "", n.lower()), n) for n in names]
    spare = [c for method, c in _COLOURS.items() if method not in methods] or [
        "#777777"
    ]
    others = [method for method in dict.fromkeys(methods) if method not in _COLOURS]
    colours = {**_COLOURS, **{m: spare[i % len(spare)] for i, m in enumerate(others)}}
    markers = [
        _MARKERS.get(seeds[0].protocol, "s" if name.endswith("-S") else "o")
        for name, seeds in zip(names, series.values())
    ]
    looks = [(colours[method], marker) for method, marker in zip(methods, markers)]
    totals, found = Counter(looks), []
    used: Counter[Any] = Counter()
    for look in looks:
        whiteness = 0.75 * used[look] / totals[look]
        colour = (1 - whiteness) * np.array(to_rgb(look[0])) + whiteness
        line = _LINES[used[look] % len(_LINES)]
        found.append({"color": tuple(colour), "marker": look[1], "linestyle": line})
        used[look] += 1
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
