"""The output folder: a file for each result, reference and checkpoint."""

from __future__ import annotations

import json
import platform
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .. import __version__, average_accuracy, forgetting, intransigence, load_result
from .._atomic import atomic_write
from ..core.checks import check_number, check_stamp, stamp
from ..results.files import FORMAT_VERSION
from .config import Config


def _write_json(path: Path, content: dict[str, Any]) -> None:
    entries = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in content.items())
    with atomic_write(path) as file:
        file.write(("{\n" + ",\n".join(entries) + "\n}\n").encode())


def new_result(config: Config, accuracy: Any, seconds: float) -> dict[str, Any]:
    """The content of a result file, as yet without a reference."""
    packages = ("avalanche-lib", "torch", "torchvision", "numpy")
    return {
        "format_version": FORMAT_VERSION,
        "name": f"{config.name}, {config.head}-head",
        "config": config.to_json(),
        "versions": {
            "rwalk_avalanche": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in packages},
        },
        "finished": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "seconds": round(seconds, 2),
        "accuracy": accuracy,
        "average_accuracy": average_accuracy(accuracy),
        "forgetting": forgetting(accuracy) if len(accuracy) > 1 else None,
        "intransigence": None,
        "reference": None,
        "reference_config": None,
    }


def with_reference(
    result: dict[str, Any], joint: Config, values: Any
) -> dict[str, Any]:
    """``result`` with the intransigence against these reference accuracies."""
    return {
        **result,
        "intransigence": intransigence(result["accuracy"], values),
        "reference": values,
        "reference_config": joint.to_json(),
    }


class Store:
    """Any number of processes, on any number of machines, can share one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _reference_path(self, joint: Config) -> Path:
        return self.folder / "references" / f"{joint.stem}.ref"

    def checkpoint(self, config: Config) -> Path:
        """Where the training of ``config`` keeps its state."""
        return self.folder / "checkpoints" / f"{config.training.stem}.pt"

    def drop_checkpoint(self, config: Config) -> None:
        """Remove that state, and what a killed process had written of it."""
        path = self.checkpoint(config)
        for file in list(path.parent.glob(f"*{path.name}*")):
            file.unlink(missing_ok=True)

    def result(self, config: Config) -> dict[str, Any] | None:
        """The stored result of ``config``, if there is one."""
        path = self.folder / f"{config.stem}.json"
        if not path.exists():
            return None
        result = load_result(path)
        if result["config"] != config.to_json():
            raise ValueError(f"{path} holds the result of another configuration")
        return result

    def save_result(self, config: Config, result: dict[str, Any]) -> None:
        _write_json(self.folder / f"{config.stem}.json", result)

    def reference(self, joint: Config) -> list[float | None]:
        """The cached a*_k, with None for those not yet trained."""
        path = self._reference_path(joint)
        if not path.exists():
            return [None] * joint.tasks
        try:
            cached = json.loads(path.read_bytes())
            check_stamp(cached, "rwalk-bench reference")
            values = cached["reference"]
            if cached["config"] != joint.to_json() or len(values) != joint.tasks:
                raise ValueError("it is of another configuration")
            return [a if a is None else check_number("accuracy", a, 1) for a in values]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot use {path}: {error}") from None

    def save_reference(self, joint: Config, values: list[float | None]) -> None:
        content = {"config": joint.to_json(), "reference": values}
        _write_json(
            self._reference_path(joint), {**stamp("rwalk-bench reference"), **content}
        )
