"""Figures of accuracy matrices and of result files."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..metrics import measures
from ..metrics.measures import Score
from .series import MARKERS, Seed, add_legend, as_series, score_of, styles

_NEARBY = 0.03  # of an axis: closer points would hide each other


def _or_nan(function: Callable[..., float], *args: object) -> float:
    try:
        return function(*args)
    except measures.MissingEntryError:
        return math.nan


def _over_seeds(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean and the deviation. They are NaN where a seed has no value."""
    values = np.array(values, float)
    return values.mean(0), values.std(0, ddof=min(1, len(values) - 1))


def _triangle(accuracy: measures.Matrix) -> list[list[float]]:
    tasks = range(1, len(accuracy) + 1)
    return [
        [_or_nan(measures.entry, accuracy, k, j) if j <= k else math.nan for j in tasks]
        for k in tasks
    ]


def _one_matrix(run: Any) -> tuple[str, Score | None, np.ndarray, np.ndarray]:
    """Give a title, the score, and the mean and deviation of each entry."""
    series = as_series(run)
    if len(series) != 1:
        raise ValueError(f"this plot shows one method, and got {', '.join(series)}")
    ((name, seeds),) = series.items()
    parts = [name, f"mean of {len(seeds)} seeds" if len(seeds) > 1 else ""]
    title = textwrap.fill(", ".join(filter(None, parts)), 50)
    triangles = [_triangle(seed.accuracy) for seed in seeds]
    return (title, score_of(series), *_over_seeds(triangles))


def _measures(seed: Seed, k: int) -> list[float]:
    """Compute A_k, F_k and I_k."""
    return [
        _or_nan(measures.average_accuracy, seed.accuracy, k),
        _or_nan(measures.forgetting, seed.accuracy, k) if k > 1 else math.nan,
        _or_nan(measures.intransigence, seed.accuracy, seed.reference, k),
    ]


def _in_percent(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_formatter(
            lambda value, _: f"{round(100 * value, 6):g}".replace("-", "−")
        )


def _label(axis: Any, score: Score | None, text: str, unit: str) -> None:
    """Label an axis: accuracies in percent or points, and any other score as it is."""
    if score is None:
        _in_percent(axis)
    label = f"{text} ({unit})" if score is None else text
    axis.set_label_text(label.format("accuracy" if score is None else score.name))


def _count_tasks(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _curve(
    axes: Any, means: Any, deviations: Any, place: int, of: int, **style: Any
) -> None:
    """Draw against k, a little sideways, so that equal values stay visible."""
    tasks = np.arange(1, len(means) + 1) + (place - (of - 1) / 2) * min(0.07, 0.7 / of)
    axes.plot(tasks, means, markersize=5, linewidth=1.2, **style)
    if np.nansum(deviations):
        axes.vlines(
            tasks, means - deviations, means + deviations, style["color"], lw=0.8
        )


def plot_matrix(run: Any) -> Figure:
    """Draw the accuracy matrix as a heat map.

    :param run: an accuracy matrix, a result file's path, or a loaded result. A list of
        these is taken as seeds, and averaged.

    Example::

        plot_matrix([[0.99], [0.80, 0.97]]).savefig("matrix.png")
    """
    title, score, cells, _ = _one_matrix(run)
    edge = len(cells) + 0.5
    figure = Figure((5.6, 4.6), layout="constrained")
    axes = figure.subplots()
    shades = "viridis_r" if score and score.lower_is_better else "viridis"
    limits: Any = {} if score else {"vmin": 0, "vmax": 1}
    image = axes.imshow(cells, shades, extent=(0.5, edge, edge, 0.5), **limits)
    for k, row in enumerate(cells if len(cells) <= 12 else [], 1):
        for j, value in enumerate(row, 1):
            if not math.isnan(value):
                colour = "black" if image.cmap(image.norm(value))[1] > 0.65 else "white"
                text = f"{value:.3g}" if score else f"{100 * value:.1f}"
                axes.text(j, k, text, ha="center", va="center", color=colour, size=8)
    axes.set(xlabel="Tested on task", ylabel="After training task")
    axes.set_title(title, parse_math=False)
    _count_tasks(axes.xaxis, axes.yaxis)
    _label(figure.colorbar(image).ax.yaxis, score, "{}" if score else "Accuracy", "%")
    return figure


def plot_tasks(run: Any) -> Figure:
    """Draw the accuracy on each task as training goes on.

    :param run: as for :func:`plot_matrix`. Bars are the standard deviation over seeds.

    Example::

        plot_tasks([[0.99], [0.80, 0.97]]).savefig("tasks.png")
    """
    title, score, means, deviations = _one_matrix(run)
    count = len(means)
    figure = Figure((5.6, 4), layout="constrained")
    axes = figure.subplots()
    for j in range(count):
        colour = colormaps["viridis"](0.9 * j / max(1, count - 1))
        marker = MARKERS[j % len(MARKERS)]
        _curve(
            axes, means[:, j], deviations[:, j], j, count, color=colour, marker=marker
        )
    axes.set(xlabel="Tasks trained, k")
    axes.set_title(title, parse_math=False)
    _count_tasks(axes.xaxis)
    _label(axes.yaxis, score, "{}" if score else "Accuracy", "%")
    if count <= 36:
        add_legend(figure, axes.lines, [f"Task, {j + 1}" for j in range(count)])
    return figure


def plot_measures(runs: Any, reference: Sequence[float | None] | None = None) -> Figure:
    """Draw A_k, F_k and, where there is a reference, I_k against k.

    :param runs: one run as for :func:`plot_matrix`; a list of matrices, which are
        seeds; a list of results, whose seeds are averaged; or a mapping from legend
        entry to any of these. Bars are the standard deviation over seeds.
    :param reference: a*_k for all runs. By default a result file's own is used.

    Example::

        runs = {"RWalk": [[0.99], [0.90, 0.95]], "Vanilla": [[0.99], [0.60, 0.98]]}
        plot_measures(runs, reference=[0.99, 0.98]).savefig("measures.png")
    """
    series = as_series(runs, reference)
    labels = [
        ("Average {} $A_k$", "%"),
        ("Forgetting $F_k$", "points"),
        ("Intransigence $I_k$", "points"),
    ]
    if not any(len(seed.reference) for seeds in series.values() for seed in seeds):
        labels.pop()
    figure = Figure((3.7 * len(labels), 3.8), layout="constrained")
    panels = figure.subplots(1, len(labels), sharex=True)
    for place, (seeds, style) in enumerate(zip(series.values(), styles(series))):
        tasks = range(1, len(seeds[0].accuracy) + 1)
        means, deviations = _over_seeds(
            [[_measures(s, k) for k in tasks] for s in seeds]
        )
        for axes, mean, deviation in zip(panels, means.T, deviations.T):
            _curve(axes, mean, deviation, place, len(series), **style)
    for axes, label in zip(panels, labels):
        axes.set(xlabel="Tasks trained, k")
        _count_tasks(axes.xaxis)
        _label(axes.yaxis, score_of(series), *label)
    add_legend(figure, panels[0].lines, list(series))
    return figure


def plot_plane(runs: Any, reference: Sequence[float | None] | None = None) -> Figure:
    """Draw forgetting against intransigence after the last task, in four quadrants.

    PBT and NBT are positive and negative backward transfer, PFT and NFT forward. A
    point that would hide an earlier one is drawn as an outline around it. The
    arguments are those of :func:`plot_measures`.

    Example::

        runs = {"RWalk": [[0.99], [0.90, 0.95]], "Vanilla": [[0.99], [0.60, 0.98]]}
        plot_plane(runs, reference=[0.99, 0.97]).savefig("plane.png")
    """
    series = as_series(runs, reference)
    found = []
    for name, seeds in series.items():
        found.append(_over_seeds([_measures(s, len(s.accuracy))[1:] for s in seeds]))
        if np.isnan(found[-1][0]).any():
            raise ValueError(
                f"cannot place {name or 'the run'} on the plane: it needs two tasks, a "
                f"full matrix and the last task's reference accuracy"
            )
    points, spreads = np.array(found).swapaxes(0, 1)
    low, high = np.minimum(0, (points - spreads).min(0)), np.maximum(
        0, (points + spreads).max(0)
    )
    margin = 0.2 * np.maximum(high - low, 0.01)
    low, high = low - margin, high + margin
    figure = Figure((5.6, 4.8), layout="constrained")
    axes = figure.subplots()
    handles, sizes = [], np.zeros(0)
    for place, (point, spread, style) in enumerate(
        zip(points, spreads, styles(series))
    ):
        covered = (abs(points[:place] - point) < _NEARBY * (high - low)).all(1)
        size = next(s for s in range(7, 10**6, 4) if s not in sizes[covered])
        sizes = np.append(sizes, size)
        style = {**style, "linestyle": ""}
        outline: dict[str, Any] = (
            {"markerfacecolor": "none", "markeredgewidth": 1.4} if size > 7 else {}
        )
        axes.plot(*point, markersize=size, **style, **outline)
        handles.append(Line2D([], [], markersize=7, **style, **outline))
        (x, y), (across, up) = point, spread
        axes.hlines(y, x - across, x + across, style["color"], lw=0.7, zorder=1)
        axes.vlines(x, y - up, y + up, style["color"], lw=0.7, zorder=1)
    add_legend(figure, handles, list(series))
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes.axhline(0, color="grey", linewidth=0.8, zorder=0)
    axes.axvline(0, color="grey", linewidth=0.8, zorder=0)
    for x, side, backward in (0.01, "left", "PBT"), (0.99, "right", "NBT"):
        for y, level, forward in (0.01, "bottom", "PFT"), (0.99, "top", "NFT"):
            text = f"{backward}, {forward}"
            axes.text(
                x,
                y,
                text,
                ha=side,
                va=level,
                c="grey",
                size=8,
                transform=axes.transAxes,
            )
    _label(axes.xaxis, score_of(series), "Forgetting $F$", "points")
    _label(axes.yaxis, score_of(series), "Intransigence $I$", "points")
    return figure


def plot_capacity(metric: Any) -> Figure:
    """Draw the penalty's cost for each task, and how far it held each layer back.

    :param metric: what :func:`capacity_metrics` returned, or its one element.

    Example::

        from avalanche.training.plugins import EvaluationPlugin

        rwalk = RWalkPlugin(10)
        capacity = capacity_metrics(rwalk)
        strategy = make_strategy(plugins=[rwalk], evaluator=EvaluationPlugin(capacity))
        strategy.train(benchmark.train_stream)
        plot_capacity(capacity).savefig("capacity.png")
    """
    (metric,) = metric if isinstance(metric, list) else [metric]
    if not metric.costs:
        raise ValueError("the metric has no values yet: train a task first")
    layers = list(dict.fromkeys(layer for task in metric.held_back for layer in task))
    shares = [
        [task.get(layer, math.nan) for task in metric.held_back] for layer in layers
    ]
    count, height = len(metric.costs), min(12, 0.9 + 0.2 * len(layers))
    figure = Figure((7, 2.8 + height), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[2.4, height])
    above.plot(range(1, count + 1), metric.costs, "o-", color="#0072B2", markersize=4)
    above.set(ylabel="Penalty's cost (points)")
    extent = (0.5, count + 0.5, len(layers) - 0.5, -0.5)
    image = below.imshow(shares, vmin=0, vmax=1, extent=extent, aspect="auto")
    shown = range(0, len(layers), -(-len(layers) // 60))
    below.set_yticks(shown, [layers[i] for i in shown], size=8, parse_math=False)
    below.set(xlabel="Task", ylabel="Layer")
    figure.colorbar(
        image, label="Held back (%)", format=lambda a, _: f"{100 * a:.0f}", aspect=8
    )
    _count_tasks(below.xaxis)
    _in_percent(above.yaxis)
    return figure
