"""Carrying a regulariser's state in its optimizer's, which every trainer saves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..core.hooks import shadowed
from ..core.regulariser import Regulariser


@contextmanager
def state_in_checkpoints(
    regulariser: Regulariser, model: nn.Module, optimizer: Optimizer
) -> Iterator[None]:
    """In the block, the optimizer saves and loads the regulariser with itself.

    The entry stands among the parameters' states, where torch keeps it. So one that
    was loaded before the block is found too. The two methods are wrapped, since an
    optimizer that has its own need not call torch's hooks.
    """
    prefix = f"rwalk_avalanche.{regulariser.method.kind}."
    save_optimizer, load_optimizer = optimizer.state_dict, optimizer.load_state_dict

    def our_keys(states: Mapping[Any, Any]) -> list[str]:
        """List the entries of this kind. Regularisers may share an optimizer."""
        return [k for k in states if isinstance(k, str) and k.startswith(prefix)]

    def restore(entry: Mapping[str, Any]) -> None:
        # An optimizer that goes on from an earlier task does not undo that task's end.
        if entry["regulariser"]["tasks"] >= regulariser.statistics.tasks:
            regulariser.load_state_dict(entry["regulariser"], model)
            regulariser.earlier_states.steps.update(entry["steps_by_weights"])
            regulariser.hold_layers(model)

    def state_dict(*args: Any, **kwargs: Any) -> dict[str, Any]:
        saved = save_optimizer(*args, **kwargs)
        regulariser.note_weights(model)
        states = dict(saved.get("state", {}))
        keys = (f"{prefix}{number}" for number in count())
        states[next(key for key in keys if key not in states)] = {
            "regulariser": regulariser.state_dict(),
            "steps_by_weights": dict(regulariser.earlier_states.steps),
        }
        return {**saved, "state": states}

    def load_state_dict(state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        states = dict(state_dict.get("state", {}))
        if not (keys := our_keys(states)):
            return load_optimizer(state_dict, *args, **kwargs)
        entry = states.pop(max(keys))  # the last block to begin is the first to load
        load_optimizer({**state_dict, "state": states}, *args, **kwargs)
        restore(entry)

    loaded: Any = optimizer.state
    if keys := our_keys(loaded):
        restore(loaded.pop(min(keys)))
    with shadowed(optimizer, state_dict=state_dict, load_state_dict=load_state_dict):
        yield
