"""Reading the result files of ``rwalk-bench``."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ..metrics.measures import average_accuracy, intransigence

FORMAT_VERSION = 1


def load_result(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read and check one result file.

    :raises ValueError: naming the file, if it is damaged or of a newer format.

    Example::

        from pathlib import Path

        for path in Path("results").glob("*.json"):
            print(path.name, load_result(path)["average_accuracy"])
    """
    try:
        result = json.loads(Path(path).read_bytes())
        version = result["format_version"]
        if version == FORMAT_VERSION:
            _check(result)
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, and this release reads "
            f"{FORMAT_VERSION}: upgrade rwalk_avalanche"
        )
    return result


def _check(result: dict[str, Any]) -> None:
    accuracy, tasks = result["accuracy"], result["config"]["tasks"]
    if [len(row) for row in accuracy] != list(range(1, tasks + 1)):
        raise ValueError(f"its accuracy matrix is not a triangle of {tasks} rows")
    for k in range(1, tasks + 1):
        average_accuracy(accuracy, k)
    if result["reference"] is not None:
        intransigence(accuracy, result["reference"])
    if not isinstance(result["name"], str):
        raise ValueError(f"its name is {result['name']!r}")
