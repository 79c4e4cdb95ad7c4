"""Callbacks that run before or after those of all other plugins."""

from __future__ import annotations

from typing import Any

from avalanche.core import SupervisedPlugin


class OrderFreePlugin(SupervisedPlugin):
    """A plugin whose result does not depend on its place in ``strategy.plugins``.

    A method ``_first_<callback>`` runs before that callback of any other plugin, and
    ``_last_<callback>`` after. For this, two relays stand at the ends of
    ``strategy.plugins`` while an experience trains.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**{"supports_distributed": True, **kwargs})

    def before_train_dataset_adaptation(
        self, strategy: Any, *args: Any, **kwargs: Any
    ) -> None:
        # A new list, because Avalanche is iterating over the old one.
        first, last = _Relay(self, "_first_"), _Relay(self, "_last_")
        strategy.plugins = [first, *strategy.plugins, last]

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if any(map(self._is_own_relay, strategy.plugins)):
            return
        # The strategy skips dataset adaptation, or the plugin joined after it.
        self.before_train_dataset_adaptation(strategy)
        for relay in filter(self._is_own_relay, strategy.plugins):
            if hasattr(relay, "before_training_exp"):
                relay.before_training_exp(strategy, **kwargs)

    def _first_before_training(self, strategy: Any, **kwargs: Any) -> None:
        """Reached only through a relay that an interrupted experience left."""
        self._remove_relays(strategy)

    def _last_after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._remove_relays(strategy)

    def _remove_relays(self, strategy: Any) -> None:
        strategy.plugins = [p for p in strategy.plugins if not self._is_own_relay(p)]

    def _is_own_relay(self, plugin: Any) -> bool:
        return isinstance(plugin, _Relay) and plugin.owner is self


class _Relay:
    """Offers the owner's methods that start with ``prefix`` as callbacks."""

    supports_distributed = True

    def __init__(self, owner: OrderFreePlugin, prefix: str) -> None:
        self.owner = owner
        for name in dir(type(owner)):
            if name.startswith(prefix):
                setattr(self, name[len(prefix) :], getattr(owner, name))
