"""The runner's checkpoints: the states of a strategy's parts, after a task."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def save(path: Path, parts: Sequence[Any], done: int, seconds: float) -> None:
    """Write the parts' states, with the tasks done and the time that they took."""
    states = [part.state_dict() for part in parts]
    with atomic_write(path) as file:
        torch.save(
            {
                **format_header(_KIND),
                "done": done,
                "seconds": seconds,
                "states": states,
            },
            file,
        )


def resume(path: Path, parts: Sequence[Any]) -> tuple[int, float]:
    """Load what :func:`save` wrote, if anything. Returns tasks done and seconds."""
    if not path.exists():
        return 0, 0.0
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
    return saved["done"], saved["seconds"]
