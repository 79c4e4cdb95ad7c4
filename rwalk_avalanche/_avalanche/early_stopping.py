"""Noticing that a plugin has put earlier weights back into the model."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Iterable

from ..core.parameters import weights_fingerprint
from .strategies import Strategy, is_stopping


class EarlierWeights:
    """The weights that a task has passed through, and a state for the best of them.

    A state is kept whenever a plugin that has a ``best_state``, as
    ``EarlyStoppingPlugin`` does, changes it. Of other epochs only a fingerprint is
    kept.
    """

    def __init__(self, plugins: Iterable[Any] = ()) -> None:
        self.stoppers = [plugin for plugin in plugins if hasattr(plugin, "best_state")]
        self._steps: dict[bytes, int] = {}  # taken when the weights were these
        self._best: dict[int, tuple[Any, bytes, Any]] = {}  # by id of the plugin

    def note_epoch(self, strategy: Strategy, steps: int) -> None:
        """Call after each epoch."""
        if strategy.train_epochs > 1:
            self._steps[weights_fingerprint(strategy.model)] = steps

    def note_best(
        self, strategy: Strategy, steps: int, save: Callable[[], Any]
    ) -> bool:
        """Call after the other plugins. Returns whether one may have gone back."""
        for plugin in self.stoppers:
            best = getattr(plugin, "best_state", None)
            if best is not None and best is not self._best.get(id(plugin), [None])[0]:
                fingerprint = weights_fingerprint(strategy.model)
                self._steps[fingerprint] = steps
                self._best[id(plugin)] = best, fingerprint, save()
        return is_stopping(strategy)

    def state_to_restore(self, strategy: Strategy, steps: int, owner: str) -> Any:
        """What was saved with these weights, if they are from before ``steps``."""
        now = weights_fingerprint(strategy.model) if self._steps else b""
        if self._steps.get(now, steps) == steps:
            return None
        for _, fingerprint, state in self._best.values():
            if fingerprint == now:
                return state
        warnings.warn(
            f"the weights of an earlier epoch were restored, but the running sums of "
            f"{owner} include the later steps. They are rolled back only for a plugin "
            f"that keeps those weights in best_state, as EarlyStoppingPlugin does.",
            stacklevel=2,
        )
        del self._steps[now]
        return None
