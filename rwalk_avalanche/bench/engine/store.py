"""The output folder: a file for each result, reference and checkpoint."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..._base.checks import check_number
from ..._base.files import atomic_write
from ..._stored.states import format_header, upgraded
from ...results.files import Result, load_result, write_json
from .plan import Accuracies, Reference, Run

_REFERENCE = "rwalk-bench reference"


class Store:
    """Any number of processes can share one folder. Files go by a run's ``stem``."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise ValueError(f"cannot write to {folder}")
        self.folder = folder.absolute()  # a worker may be in another directory

    def trials(self) -> Store:
        """Open the store of a search's runs, which tables of this folder leave out."""
        return Store(self.folder / "trials")

    def lock(self, stem: str) -> Path:
        """Name the file that is locked while this training runs."""
        return self.folder / ".locks" / f"{stem}.lock"

    def checkpoint(self, stem: str) -> Path:
        """Name the file in which a training keeps its state."""
        return self.folder / "checkpoints" / f"{stem}.pt"

    def drop_checkpoint(self, stem: str) -> None:
        """Remove that state, and what a killed process had written of it."""
        path = self.checkpoint(stem)
        for file in list(path.parent.glob(f"*{path.name}*")):
            file.unlink(missing_ok=True)

    def result(self, run: Run) -> Result | None:
        """Read the run's result, if there is one on its data."""
        path = self.folder / f"{run.stem}.json"
        if not path.exists():
            return None
        result = load_result(path)
        if result["config"] != run.config:
            raise ValueError(f"{path} holds the result of another configuration")
        return result if result.get("seed_data_sha256", "") == run.seed_data else None

    def save_result(self, stem: str, result: Result) -> None:
        """Write a result, over any that has this stem."""
        write_json(self.folder / f"{stem}.json", result)

    def results(self) -> Iterator[tuple[str, Result]]:
        """Give the stem and the content of each result that can be read."""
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

    def reference(self, reference: Reference) -> Accuracies:
        """Read the stored a*_k, with None for those not yet trained."""
        path, tasks = self._reference_path(reference.stem), reference.config["tasks"]
        if not path.exists():
            return [None] * tasks
        try:
            stored = upgraded(json.loads(path.read_bytes()), _REFERENCE)
            values = stored["reference"]
            if stored["config"] != reference.config or len(values) != tasks:
                raise ValueError("it is of another configuration")
            return [a if a is None else check_number("accuracy", a, 1) for a in values]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot use {path}: {error}") from None

    def save_reference(self, reference: Reference, values: Accuracies) -> None:
        """Write the a*_k of the joint models."""
        content = {"config": reference.config, "reference": values}
        path = self._reference_path(reference.stem)
        write_json(path, {**format_header(_REFERENCE), **content})
