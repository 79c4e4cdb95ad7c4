"""Callbacks that run before or after those of all other plugins.

Avalanche calls plugins in the order of ``strategy.plugins``. While an experience
trains, a conductor stands first in that list, and rearranges the rest for each event.
"""

from __future__ import annotations

from functools import wraps
from types import SimpleNamespace
from typing import Any, Callable, ClassVar, TypeVar, cast

from avalanche.core import SupervisedPlugin

from .strategies import Strategy

Callback = TypeVar("Callback", bound=Callable[..., None])


def runs_first(callback: Callback) -> Callback:
    """Marks a callback that comes before the same callback of unmarked plugins."""
    return _placed(callback, -1)


def runs_last(callback: Callback) -> Callback:
    """Marks a callback that comes after the same callback of unmarked plugins."""
    return _placed(callback, 1)


def _placed(callback: Callback, place: int) -> Callback:
    event = callback.__name__

    @wraps(callback)
    def noted(self: Any, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if event == "before_training_exp":  # a strategy may skip the event before it
            _add_conductor(strategy)
        callback(self, strategy, *args, **kwargs)
        self._latest_event = event

    vars(noted)["place"] = place
    return cast(Callback, noted)


class OrderFreePlugin(SupervisedPlugin):
    """A plugin whose result does not depend on its place in ``strategy.plugins``.

    An override of a marked callback runs in that callback's place. If it does not call
    ``super()``, the marked callback runs right after it.
    """

    _marked: ClassVar[dict[str, Any]] = {}
    _latest_event = ""
    in_trials = True  # a copy of it takes part in trial trainings

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**{"supports_distributed": True, **kwargs})
        own = {
            k: v for k, v in vars(cls).items() if callable(v) and hasattr(v, "place")
        }
        cls._marked = {**cls._marked, **own}

    def before_train_dataset_adaptation(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        _add_conductor(strategy)

    def _experience_ended(self, strategy: Strategy) -> None:
        """Runs when every plugin has had its ``after_training_exp``."""


def _add_conductor(strategy: Strategy) -> None:
    if not strategy.plugins or not isinstance(strategy.plugins[0], _Conductor):
        # A new list, because Avalanche is iterating over the old one.
        strategy.plugins = [_Conductor(), *_without_conductor(strategy)]


def _without_conductor(strategy: Strategy) -> list[Any]:
    return [plugin for plugin in strategy.plugins if not isinstance(plugin, _Conductor)]


def _conducting(event: str) -> Callable[..., None]:
    def conduct(self: _Conductor, strategy: Strategy, **kwargs: Any) -> None:
        # Avalanche goes on through the list that it has begun. The strategy gets a copy
        # in the user's order, for the next event and for any that this one causes.
        running = strategy.plugins
        strategy.plugins = running[:]
        listed, order = self._orders.get(event, ([], []))
        if listed != running:
            start = running.index(self) + 1
            order = running[:start] + _in_order(running[start:], event)
            self._orders[event] = running[:], order
        running[:] = order

    return conduct


class _Conductor:
    supports_distributed = True

    def __init__(self) -> None:
        self._orders: dict[str, tuple[list[Any], list[Any]]] = {}  # as listed, as run

    def __reduce__(self) -> Any:
        return _Conductor, ()

    before_training_exp = _conducting("before_training_exp")
    before_training_epoch = _conducting("before_training_epoch")
    before_training_iteration = _conducting("before_training_iteration")
    before_forward = _conducting("before_forward")
    after_forward = _conducting("after_forward")
    before_backward = _conducting("before_backward")
    after_backward = _conducting("after_backward")
    before_update = _conducting("before_update")
    after_update = _conducting("after_update")
    after_training_epoch = _conducting("after_training_epoch")
    after_training_exp = _conducting("after_training_exp")


def _in_order(plugins: list[Any], event: str) -> list[Any]:
    def marked(plugin: Any) -> Any:
        return (
            plugin._marked.get(event) if isinstance(plugin, OrderFreePlugin) else None
        )

    order, does_nothing = [], getattr(SupervisedPlugin, event)
    for plugin in sorted(plugins, key=lambda p: getattr(marked(p), "place", 0)):
        if getattr(getattr(plugin, event, None), "__func__", None) is does_nothing:
            continue
        callback = marked(plugin)
        overridden = callback and getattr(type(plugin), event) is not callback
        order.append(_completing(plugin, event, callback) if overridden else plugin)
    if event == "after_training_exp":
        order.append(SimpleNamespace(after_training_exp=_end_experience))
    return order


def _completing(plugin: OrderFreePlugin, event: str, callback: Any) -> Any:
    """Runs the plugin's override, and then ``callback`` if the override has not."""

    def run(strategy: Strategy, **kwargs: Any) -> None:
        plugin._latest_event = ""
        getattr(plugin, event)(strategy, **kwargs)
        if not plugin._latest_event:
            callback(plugin, strategy, **kwargs)

    return SimpleNamespace(**{event: run})


def _end_experience(strategy: Strategy, **kwargs: Any) -> None:
    strategy.plugins = _without_conductor(strategy)
    for plugin in strategy.plugins:
        if isinstance(plugin, OrderFreePlugin):
            plugin._experience_ended(strategy)
