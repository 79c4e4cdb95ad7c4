"""Figures of accuracy matrices and of result files."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from statistics import fmean
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..metrics import measures
from .files import load_result


class _Run(NamedTuple):
    accuracy: measures.Matrix
    reference: Sequence[float | None]
    name: str
    setting: Any = None  # runs are averaged only if this is equal


def _is_path(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike))


def _run(source: Any, reference: Any = None) -> _Run:
    source = load_result(source) if _is_path(source) else source
    if not isinstance(source, Mapping):
        if not len(source):
            raise ValueError("the accuracy matrix is empty")
        return _Run(source, [] if reference is None else reference, "")
    setting = {k: v for k, v in source["config"].items() if k != "seed"}
    reference = (source["reference"] or []) if reference is None else reference
    return _Run(source["accuracy"], reference, source["name"], setting)


def _is_one_run(source: Any) -> bool:
    if _is_path(source):
        return True
    if isinstance(source, Mapping):
        return "format_version" in source
    return not any(_is_path(item) or isinstance(item, Mapping) for item in source)


def _series(runs: Any, reference: Any) -> dict[str, list[_Run]]:
    """The runs to average, by legend entry."""
    if isinstance(runs, Mapping) and not _is_one_run(runs):
        return {
            str(name): [_run(s, reference) for s in ([v] if _is_one_run(v) else v)]
            for name, v in runs.items()
        }
    series: dict[str, list[_Run]] = defaultdict(list)
    for source in [runs] if _is_one_run(runs) else runs:
        run = _run(source, reference)
        name, copies = run.name, 1
        while series[name] and series[name][0].setting != run.setting:
            copies += 1
            name = f"{run.name} ({copies})"
        series[name].append(run)
    return series


def _or_nan(function: Callable[..., float], *args: Any) -> float:
    try:
        return function(*args)
    except measures.MissingEntryError:
        return math.nan


def _triangle(accuracy: measures.Matrix) -> list[list[float]]:
    tasks = range(1, len(accuracy) + 1)
    return [
        [_or_nan(measures.entry, accuracy, k, j) if j <= k else math.nan for j in tasks]
        for k in tasks
    ]


def _means(runs: list[_Run], k: int) -> list[float]:
    """A_k, F_k and I_k over the runs, NaN where one of them lacks it."""
    each = [
        (
            _or_nan(measures.average_accuracy, run.accuracy, k),
            _or_nan(measures.forgetting, run.accuracy, k) if k > 1 else math.nan,
            _or_nan(measures.intransigence, run.accuracy, run.reference, k),
        )
        for run in runs
    ]
    return [fmean(values) for values in zip(*each)]


def _style(index: int) -> dict[str, Any]:
    return {"color": colormaps["tab10"](index % 10), "marker": "osD^vPX"[index % 7]}


def _legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    if any(names):
        legend = figure.legend(handles, names, loc="outside right upper", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)


def _count_tasks(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def plot_matrix(run: Any) -> Figure:
    """The accuracy matrix as a heat map.

    :param run: an accuracy matrix, a result file's path, or a loaded result.

    Example::

        plot_matrix([[0.99], [0.80, 0.97]]).savefig("matrix.png")
    """
    accuracy, _, name, _ = _run(run)
    cells, edge = _triangle(accuracy), len(accuracy) + 0.5
    figure = Figure((5.6, 4.6), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(cells, vmin=0, vmax=1, extent=(0.5, edge, edge, 0.5))
    for k, row in enumerate(cells if len(cells) <= 12 else [], 1):
        for j, value in enumerate(row, 1):
            if not math.isnan(value):
                colour = "black" if value > 0.6 else "white"
                text = f"{100 * value:.1f}"
                axes.text(j, k, text, ha="center", va="center", color=colour, size=8)
    axes.set(xlabel="Tested on task", ylabel="After training task")
    axes.set_title(name, parse_math=False)
    _count_tasks(axes.xaxis, axes.yaxis)
    figure.colorbar(image, label="Accuracy (%)", format=lambda a, _: f"{100 * a:.0f}")
    return figure


def plot_tasks(run: Any) -> Figure:
    """The accuracy on each task as training goes on.

    :param run: an accuracy matrix, a result file's path, or a loaded result.

    Example::

        plot_tasks([[0.99], [0.80, 0.97]]).savefig("tasks.png")
    """
    accuracy, _, name, _ = _run(run)
    tasks = range(1, len(accuracy) + 1)
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for index, column in enumerate(zip(*_triangle(accuracy))):
        axes.plot(tasks, column, **_style(index))
    axes.set(xlabel="Tasks trained, k", ylabel="Accuracy")
    axes.set_title(name, parse_math=False)
    _count_tasks(axes.xaxis)
    if len(tasks) <= 20:
        _legend(figure, axes.lines, [f"Task {j}" for j in tasks])
    return figure


def plot_measures(runs: Any, reference: Sequence[float | None] | None = None) -> Figure:
    """A_k, F_k and, where there is a reference, I_k against k.

    :param runs: one run as for :func:`plot_matrix`; a list of result files, whose seeds
        are averaged; or a mapping from legend entry to either.
    :param reference: a*_k for all runs. By default a result file's own is used.

    Example::

        runs = {"RWalk": [[0.99], [0.90, 0.95]], "Vanilla": [[0.99], [0.60, 0.98]]}
        plot_measures(runs, reference=[0.99, 0.98]).savefig("measures.png")
    """
    series = _series(runs, reference)
    titles = ["Average accuracy $A_k$", "Forgetting $F_k$", "Intransigence $I_k$"]
    if not any(len(run.reference) for group in series.values() for run in group):
        titles.pop()
    figure = Figure((3.4 * len(titles) + 2, 3.8), layout="constrained")
    panels = figure.subplots(1, len(titles), sharex=True)
    for index, group in enumerate(series.values()):
        tasks = range(1, len(group[0].accuracy) + 1)
        for axes, curve in zip(panels, zip(*(_means(group, k) for k in tasks))):
            axes.plot(tasks, curve, markersize=4, **_style(index))
    for axes, title in zip(panels, titles):
        axes.set(title=title, xlabel="Tasks trained, k")
        _count_tasks(axes.xaxis)
    _legend(figure, panels[0].lines, list(series))
    return figure


def plot_plane(runs: Any, reference: Sequence[float | None] | None = None) -> Figure:
    """Forgetting against intransigence after the last task, with the four quadrants.

    PBT and NBT are positive and negative backward transfer, PFT and NFT forward. The
    arguments are those of :func:`plot_measures`.

    Example::

        runs = {"RWalk": [[0.99], [0.90, 0.95]], "Vanilla": [[0.99], [0.60, 0.98]]}
        plot_plane(runs, reference=[0.99, 0.97]).savefig("plane.png")
    """
    series = _series(runs, reference)
    figure = Figure((7.4, 4.8), layout="constrained")
    axes = figure.subplots()
    points = []
    for index, (name, group) in enumerate(series.items()):
        point = _means(group, len(group[0].accuracy))[1:]
        if any(map(math.isnan, point)):
            raise ValueError(
                f"cannot place {name or 'the run'} on the plane: it needs two tasks, a "
                f"full matrix and the last task's reference accuracy"
            )
        points.append(point)
        axes.plot(*point, linestyle="", markersize=8, **_style(index))
    _legend(figure, list(axes.lines), list(series))
    for limits, values in zip(("xlim", "ylim"), zip(*points)):
        low, high = min(0, *values), max(0, *values)
        margin = 0.27 * max(high - low, 0.01)
        axes.set(**{limits: (low - margin, high + margin)})
    axes.axhline(0, color="grey", linewidth=0.8, zorder=0)
    axes.axvline(0, color="grey", linewidth=0.8, zorder=0)
    for x, side, backward in (0.01, "left", "PBT"), (0.99, "right", "NBT"):
        for y, level, forward in (0.01, "bottom", "PFT"), (0.99, "top", "NFT"):
            text = f"{backward}, {forward}"
            axes.text(x, y, text, ha=side, va=level, c="grey", transform=axes.transAxes)
    axes.set(xlabel="Forgetting $F$", ylabel="Intransigence $I$")
    return figure
