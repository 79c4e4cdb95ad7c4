"""The forms in which the plots take runs, reduced to one: seeds, by legend entry."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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
        own = as_scored(source).reference or []
        return Seed(source, own if reference is None else reference)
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
    """Whether it is a matrix, and not a row of one."""
    first = item[0] if hasattr(item, "__len__") and len(item) else None
    return isinstance(first, (list, tuple)) or getattr(first, "ndim", 0) > 0


def as_series(runs: Any, reference: Any = None) -> dict[str, list[Seed]]:
    """The runs to average, by legend entry."""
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
    """The one score that all the runs have, or None for accuracy."""
    scores = {as_scored(seed.accuracy).score for own in series.values() for seed in own}
    if len(scores) > 1:
        raise ValueError("the runs have different scores, which cannot share an axis")
    return next(iter(scores), None)
