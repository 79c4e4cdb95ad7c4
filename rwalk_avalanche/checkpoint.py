"""Saving a whole strategy, where Avalanche's ``save_checkpoint`` fails."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import dill
from avalanche import checkpointing

from .files import atomic_write


def save_checkpoint(strategy: Any, path: str | os.PathLike[str]) -> None:
    """Save the model, optimizer, plugins, metrics and random state, atomically.

    Call it between experiences, and resume with Avalanche's ``maybe_load_checkpoint``.
    The file is a pickle: load only your own, with the same torch and Avalanche.

    Example::

        from avalanche.checkpointing import maybe_load_checkpoint

        strategy = make_strategy(plugins=[RWalkPlugin(), ExemplarReplayPlugin(10)])
        strategy, done = maybe_load_checkpoint(strategy, "strategy.pt")
        for experience in benchmark.train_stream[done:]:
            strategy.train(experience)
            save_checkpoint(strategy, "strategy.pt")
    """
    before = dill.settings["byref"]
    dill.settings["byref"] = True  # dill cannot pickle torch's optimizers by value
    try:
        with atomic_write(Path(path)) as file, warnings.catch_warnings():
            # torch.optim hides its submodules from dill's check, but not from pickle.
            warnings.filterwarnings(
                "ignore", "Cannot locate reference to .*torch.optim"
            )
            checkpointing.save_checkpoint(strategy, file)
    finally:
        dill.settings["byref"] = before
