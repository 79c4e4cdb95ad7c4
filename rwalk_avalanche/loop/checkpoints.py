"""Carrying a regulariser's state in its optimizer's, which every trainer saves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..core.regulariser import Regulariser


@contextmanager
def state_in_checkpoints(
    regulariser: Regulariser, model: nn.Module, optimizer: Optimizer
) -> Iterator[None]:
    """In the block, the optimizer saves and loads the regulariser with itself.

    The entry stands among the parameters' states, where torch keeps it. So one that
    was loaded before the block is found too.
    """
    prefix = f"rwalk_avalanche.{regulariser.method.kind}."

    def save(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        regulariser.note_weights(model)
        keys = (f"{prefix}{number}" for number in count())  # several may share it
        saved["state"][next(key for key in keys if key not in saved["state"])] = {
            "regulariser": regulariser.state_dict(),
            "steps_by_weights": dict(regulariser.earlier_states.steps),
        }

    def load(optimizer: Optimizer) -> None:
        states: Any = optimizer.state
        keys = [
            key for key in states if isinstance(key, str) and key.startswith(prefix)
        ]
        if not keys:
            return
        entry = states.pop(min(keys))
        # An optimizer that goes on from an earlier task does not undo that task's end.
        if entry["regulariser"]["tasks"] >= regulariser.statistics.tasks:
            regulariser.load_state_dict(entry["regulariser"], model)
            regulariser.earlier_states.steps.update(entry["steps_by_weights"])
            regulariser.hold_layers(model)

    load(optimizer)
    saving = optimizer.register_state_dict_post_hook(save)
    with saving, optimizer.register_load_state_dict_post_hook(load):
        yield
