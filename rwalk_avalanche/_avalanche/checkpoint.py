"""Saving a whole strategy, where Avalanche's ``save_checkpoint`` fails."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dill
import torch
from avalanche import checkpointing
from avalanche.training.plugins import AGEMPlugin

from .._base.files import atomic_write
from .._base.hooks import shadowed
from .._base.types import Batches
from .callback_order import listed_plugins
from .strategies import Strategy


def save_checkpoint(strategy: Strategy, path: str | os.PathLike[str]) -> None:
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
        with (
            _between_experiences(strategy),
            _without_generators(strategy),
            atomic_write(Path(path)) as file,
            warnings.catch_warnings(),
        ):
            # torch.optim hides its submodules from dill's check, but not from pickle.
            warnings.filterwarnings(
                "ignore", "Cannot locate reference to .*torch.optim"
            )
            checkpointing.save_checkpoint(strategy, file)
    finally:
        dill.settings["byref"] = before


@contextmanager
def _between_experiences(strategy: Strategy) -> Iterator[None]:
    """Take out what training sets up anew, in case this is inside a callback."""
    before = dict(vars(strategy))
    strategy.plugins = listed_plugins(strategy)
    strategy.adapted_dataset, strategy.dataloader = None, []
    if strategy.device.type != "cpu":
        strategy._device_random_state = _DeviceRandomState(strategy.device)
    try:
        yield
    finally:
        vars(strategy).clear()
        vars(strategy).update(before)


def _without_generators(strategy: Strategy) -> ExitStack:
    """Stand in for A-GEM's generator, which each experience's end starts anew."""
    undo = ExitStack()
    for plugin in strategy.plugins:
        if AGEMPlugin in type(plugin).__mro__ and plugin.buffer_dataloader is not None:
            batches = _NewIterator(plugin.buffer_dataloader)
            undo.enter_context(shadowed(plugin, buffer_dliter=batches))
    return undo


class _NewIterator:
    """Unpickles as an iterator that is at the start of a loader."""

    def __init__(self, loader: Batches) -> None:
        self.loader = loader

    def __reduce__(self) -> Any:
        return iter, (self.loader,)


class _DeviceRandomState:
    """Restores a device's random state as it is unpickled. Avalanche saves none."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __reduce__(self) -> Any:
        state = torch.get_device_module(self.device).get_rng_state(self.device)
        return _restore_random_state, (str(self.device), state.tolist())


def _restore_random_state(device_name: str, state: list[int]) -> None:
    """Set a device's random state. Checkpoints name this, so it must not move."""
    device = torch.device(device_name)
    module = torch.get_device_module(device)
    if module.is_available() and (device.index or 0) < module.device_count():
        module.set_rng_state(torch.tensor(state, dtype=torch.uint8), device)
