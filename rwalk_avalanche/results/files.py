"""Result files: one JSON file for each run."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .. import __version__
from .._base.checks import check_count, check_number
from .._base.files import atomic_write
from ..metrics.measures import (
    Matrix,
    Score,
    Scores,
    as_scored,
    average_accuracy,
    entry,
    forgetting,
    intransigence,
)

Result = dict[str, Any]  # the content of a result file
Settings = dict[str, Any]  # its "config": numbers, strings and lists, by name

# A file of accuracies stays at version 1, which every release reads. Version 2 holds a
# user's own score.
ACCURACY_VERSION, SCORE_VERSION = 1, 2

# What tables rely on, in the configurations that have these settings.
_NOTHING = type(None)
_SETTING_TYPES: dict[str, Any] = {
    **dict.fromkeys(["tasks", "seed", "steps", "batch_size", "exemplars"], int),
    **dict.fromkeys(["dataset", "data_sha256", "method", "model", "recipe"], str),
    "head": (str, _NOTHING),
    "lr": (int, float),
    "lambda": (int, float, _NOTHING),
}


def slug(text: str) -> str:
    """Turn ``text`` into a part of a file name."""
    return re.sub(r"[^a-z0-9+]+", "-", text.lower()).strip("-")[:100]


def file_stem(config: Settings) -> str:
    """Make a file name that no other configuration has."""
    text = json.dumps(config, sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    stored = f"m{config['exemplars']}" if config.get("exemplars") else ""
    parts = slug(config["method"]), config["head"], stored, f"seed{config['seed']}"
    return "-".join(filter(None, [*parts, digest]))


def run_name(method: str, head: str | None) -> str:
    """Make a result's ``name``."""
    return f"{method}, {head}-head" if head else method


def write_json(path: Path, content: Result) -> None:
    """Write atomically, with a line for each key."""
    entries = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in content.items())
    with atomic_write(path) as file:
        file.write(("{\n" + ",\n".join(entries) + "\n}\n").encode())


def new_result(
    name: str, config: Settings, accuracy: Matrix, seconds: float | None, **more: object
) -> Result:
    """Make the content of a result file, as yet without a reference."""
    packages = ("avalanche-lib", "torch", "torchvision", "numpy")
    return {
        "format_version": (
            SCORE_VERSION if as_scored(accuracy).score else ACCURACY_VERSION
        ),
        "name": name,
        "config": config,
        "versions": {
            "rwalk_avalanche": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in packages},
        },
        "finished": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "seconds": seconds and round(seconds, 2),
        "accuracy": accuracy,
        "average_accuracy": average_accuracy(accuracy),
        "forgetting": forgetting(accuracy) if len(accuracy) > 1 else None,
        "intransigence": None,
        "reference": None,
        "reference_config": None,
        **more,
    }


def with_reference(result: dict[str, Any], values: Any, config: Any) -> dict[str, Any]:
    """Add the intransigence against these reference accuracies to a result."""
    return {
        **result,
        "intransigence": intransigence(result["accuracy"], values),
        "reference": values,
        "reference_config": config,
    }


def save_result(
    folder: str | os.PathLike[str],
    name: str,
    accuracy: Matrix,
    *,
    seed: int = 0,
    head: str | None = None,
    reference: Sequence[float | None] | None = None,
    dataset: str = "benchmark",
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Store a run made by hand, for tables and plots. Returns the file's path.

    Runs that differ only in ``seed`` are averaged.

    :param name: the method's name.
    :param accuracy: the whole matrix, as from ``matrix()`` of :func:`rwalk_metrics`.
        An :class:`AccuracyMatrix` brings its score, head and reference with it.
    :param head: ``"single"``, ``"multi"`` or None: how it was evaluated.
    :param reference: a*_k, for intransigence.
    :param dataset: runs with the same dataset and number of tasks share a table.
    :param settings: numbers and strings, by name. Tables show those that differ.
    :param overwrite: replace a stored run of the same name, settings and seed.

    Example::

        save_result("results", "Mine", [[0.99], [0.8, 0.97]], settings={"lr": 0.01})
    """
    if head not in (None, "single", "multi"):
        raise ValueError(f"head must be 'single', 'multi' or None, got {head!r}")
    if not isinstance(name, str):
        raise ValueError(f"name must be a string, got {name!r}")
    tasks, known = range(1, len(accuracy) + 1), as_scored(accuracy)
    head, reference = head or known.head, (
        known.reference if reference is None else reference
    )
    matrix = Scores(
        ([entry(accuracy, k, j) for j in tasks[:k]] for k in tasks), known.score
    )
    config: Any = {
        "dataset": dataset,
        "tasks": len(matrix),
        "method": name,
        "head": head,
    }
    if known.score:
        config.update(zip(("score", "lower_is_better"), known.score))
    config = with_settings({**config, "seed": seed}, settings or {})
    result = new_result(run_name(name, head), config, matrix, None)
    if reference is not None:
        values = [None if a is None else float(a) for a in reference]
        result = with_reference(result, values, None)
    _check(result)
    path = Path(folder) / f"{file_stem(config)}.json"
    if path.exists() and not overwrite and load_result(path)["accuracy"] != matrix:
        raise ValueError(
            f"{path} has other accuracies for this name, settings and seed: change one "
            f"of these, or pass overwrite=True"
        )
    write_json(path, result)
    return path


def with_settings(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """Check a user's ``settings``, and add them to ``config`` as a file holds them."""
    if clashes := sorted({*config} & {*settings}):
        raise ValueError(
            f"settings cannot have {', '.join(clashes)}: use the arguments"
        )
    stored = json.loads(json.dumps({**config, **settings}, default=_plain))
    _check_settings(stored)
    return stored


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers
        return value.tolist()
    raise ValueError(f"a setting must be a number, a string or a list, got {value!r}")


def load_result(path: str | os.PathLike[str]) -> Result:
    """Read and check one result file.

    :raises ValueError: naming the file, if it is damaged or of a newer format.

    Example::

        from pathlib import Path

        for path in Path("results").glob("*.json"):
            print(path.name, load_result(path)["average_accuracy"])
    """
    try:
        result = json.loads(Path(path).read_bytes())
        found = result["format_version"]
        if found == SCORE_VERSION:
            score = Score(
                *(result["config"][key] for key in ("score", "lower_is_better"))
            )
            result["accuracy"] = Scores(result["accuracy"], score)
        if found in (ACCURACY_VERSION, SCORE_VERSION):
            _check(result)
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if found not in (ACCURACY_VERSION, SCORE_VERSION):
        raise ValueError(
            f"{path} has format version {found!r}, and this release reads "
            f"up to {SCORE_VERSION}: upgrade rwalk_avalanche"
        )
    return result


def _check_settings(config: Settings) -> None:
    for key, value in config.items():
        is_auto = (key, value) == ("lambda", "auto")
        if not isinstance(value, _SETTING_TYPES.get(key, object)) and not is_auto:
            raise ValueError(f"its setting {key} cannot be {value!r}")


def _check(result: dict[str, Any]) -> None:
    accuracy, tasks = result["accuracy"], result["config"]["tasks"]
    _check_settings(result["config"])
    if len(accuracy) != tasks or any(
        len(row) != k for k, row in enumerate(accuracy, 1)
    ):
        raise ValueError(f"its accuracy matrix is not a triangle of {tasks} rows")
    for k in range(tasks):
        average_accuracy(accuracy, k + 1)
    average_accuracy(accuracy)  # it refuses an empty matrix
    if result["reference"] is not None:
        intransigence(accuracy, result["reference"])
    for cost in "training_seconds", "carried_bytes", "steps_a_task":
        if result.get(cost) is not None:
            check_number(cost, result[cost])
    search = result.get("search") or {"trials": 1, "searched": [], "at_edge": []}
    check_count("its number of trials", search["trials"])
    keys = [*search["searched"], *search["at_edge"], result.get("loss_mask", "")]
    if not all(isinstance(key, str) for key in keys):
        raise ValueError("its search or its loss mask is not named by text")
    if not isinstance(result["name"], str):
        raise ValueError(f"its name is {result['name']!r}")
