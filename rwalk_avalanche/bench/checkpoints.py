"""The runner's checkpoints: the states of a strategy's parts, after a task."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._atomic import atomic_write
from .._stored.states import format_header, upgraded

_KIND = "rwalk-bench checkpoint"
_DAMAGE = (
    OSError,
    RuntimeError,
    EOFError,
    ValueError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
)


class Position(NamedTuple):
    """The tasks done, and the time that they took: in all, and to train, if known."""

    done: int = 0
    seconds: float = 0.0
    training_seconds: float | None = 0.0


def save(path: Path, parts: Sequence[Any], position: Position) -> None:
    """Write the parts' states."""
    states = [part.state_dict() for part in parts]
    with atomic_write(path) as file:
        torch.save(
            {
                **format_header(_KIND),
                **position._asdict(),
                "states": states,
            },
            file,
        )


def resume(path: Path, parts: Sequence[Any]) -> Position:
    """Load what :func:`save` wrote, if anything."""
    if not path.exists():
        return Position()
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, and reads none
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        saved = upgraded(saved, _KIND)
    except _DAMAGE as error:
        cause = str(error).split("\n")[0]
        raise ValueError(f"delete the unreadable checkpoint {path} ({cause})") from None
    for part, state in zip(parts, saved["states"]):
        part.load_state_dict(state)
    return Position(*(saved[field] for field in Position._fields))
