"""The output folder: a file for each result, reference and checkpoint."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._atomic import atomic_write
from .._stored.states import format_header, upgraded
from ..core.checks import check_number
from ..results.files import load_result, write_json

Settings = Any  # a configuration, as its file holds it


class Store:
    """Any number of processes can share one folder. Files go by a run's ``stem``."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise ValueError(f"cannot write to {folder}")
        self.folder = folder.absolute()  # a worker may be in another directory

    def trials(self) -> Store:
        """The store of a search's runs, which tables of this folder leave out."""
        return Store(self.folder / "trials")

    def lock(self, stem: str) -> Path:
        """The file that whoever trains this run has locked."""
        return self.folder / ".locks" / f"{stem}.lock"

    def checkpoint(self, stem: str) -> Path:
        """Where a training keeps its state."""
        return self.folder / "checkpoints" / f"{stem}.pt"

    def drop_checkpoint(self, stem: str) -> None:
        """Remove that state, and what a killed process had written of it."""
        path = self.checkpoint(stem)
        for file in list(path.parent.glob(f"*{path.name}*")):
            file.unlink(missing_ok=True)

    def result(self, stem: str, config: Settings) -> dict[str, Any] | None:
        """The stored result, if there is one."""
        path = self.folder / f"{stem}.json"
        if not path.exists():
            return None
        result = load_result(path)
        if result["config"] != config:
            raise ValueError(f"{path} holds the result of another configuration")
        return result

    def save_result(self, stem: str, result: dict[str, Any]) -> None:
        """Write a result, or add a reference to the stored one."""
        write_json(self.folder / f"{stem}.json", result)

    def results(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Read each result that can be read, and give it after its stem."""
        for path in sorted(self.folder.glob("*.json")):
            with suppress(ValueError, FileNotFoundError):
                yield path.stem, load_result(path)

    def set_aside(self, stem: str) -> None:
        """Move what is stored under ``stem`` to ``earlier/``, which no table reads."""
        for path in self.folder / f"{stem}.json", self._reference_path(stem):
            with suppress(FileNotFoundError):
                content = path.read_bytes()
                name = f"{stem}-{hashlib.sha256(content).hexdigest()[:8]}{path.suffix}"
                with atomic_write(self.folder / "earlier" / name) as file:
                    file.write(content)
                path.unlink()

    def _reference_path(self, stem: str) -> Path:
        return self.folder / "references" / f"{stem}.ref"

    def reference(self, stem: str, config: Settings) -> list[float | None]:
        """The cached a*_k, with None for those not yet trained."""
        path = self._reference_path(stem)
        if not path.exists():
            return [None] * config["tasks"]
        try:
            cached = upgraded(json.loads(path.read_bytes()), "rwalk-bench reference")
            values = cached["reference"]
            if cached["config"] != config or len(values) != config["tasks"]:
                raise ValueError("it is of another configuration")
            return [a if a is None else check_number("accuracy", a, 1) for a in values]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot use {path}: {error}") from None

    def save_reference(self, stem: str, config: Settings, values: list[Any]) -> None:
        content = {
            **format_header("rwalk-bench reference"),
            "config": config,
            "reference": values,
        }
        write_json(self._reference_path(stem), content)
