"""Callbacks that run before or after those of all other plugins.

Avalanche calls plugins in the order of ``strategy.plugins``. While an experience
trains, a conductor stands first in that list, and rearranges the rest for each event.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar, cast

from avalanche.core import BasePlugin, SupervisedPlugin

from .._base.hooks import shadowed
from .._stored.paths import Relay
from .experiences import count_chunk, ends_task
from .strategies import Strategy, is_template_loop

Callback = TypeVar("Callback", bound=Callable[..., None])


def runs_first(callback: Callback) -> Callback:
    """Mark a callback that comes before the same callback of unmarked plugins."""
    return _placed(callback, -2)


def runs_second(callback: Callback) -> Callback:
    """Mark a callback that comes after those marked first, and before all others."""
    return _placed(callback, -1)


def runs_last(callback: Callback) -> Callback:
    """Mark a callback that comes after the same callback of unmarked plugins."""
    return _placed(callback, 1)


def _placed(callback: Callback, place: int) -> Callback:
    if callback.__name__ != "before_training_exp":
        vars(callback)["place"] = place
        return callback

    @wraps(callback)
    def noted(self: OrderFreePlugin, strategy: Strategy, **kwargs: object) -> None:
        _add_conductor(strategy)  # a strategy may skip the event before this one
        self._chunks_seen = count_chunk(strategy.experience, self._chunks_seen)
        callback(self, strategy, **kwargs)

    vars(noted)["place"] = place
    return cast(Callback, noted)


class OrderFreePlugin(SupervisedPlugin):
    """A plugin whose result does not depend on its place in ``strategy.plugins``.

    An override of a marked callback runs in that callback's place.
    """

    _places: ClassVar[dict[str, int]] = {}  # by event
    _chunks_seen = 0  # of the task. Only an online stream has more than one.
    in_trials = True  # a copy of it takes part in trial trainings

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**{"supports_distributed": True, **kwargs})
        marked = (v for v in vars(cls).values() if callable(v) and hasattr(v, "place"))
        cls._places = {
            **cls._places,
            **{callback.__name__: callback.place for callback in marked},
        }

    def before_train_dataset_adaptation(
        self, strategy: Strategy, **kwargs: object
    ) -> None:
        _add_conductor(strategy)

    @property
    def _begins_task(self) -> bool:
        return self._chunks_seen == 1

    def _ends_task(self, strategy: Strategy) -> bool:
        return ends_task(strategy.experience, self._chunks_seen)

    def _experience_ended(self, strategy: Strategy) -> None:
        """Clear up, once every plugin has had its ``after_training_exp``."""


def _add_conductor(strategy: Strategy) -> None:
    if not strategy.plugins or not isinstance(strategy.plugins[0], _Conductor):
        # A new list, because Avalanche is iterating over the old one.
        strategy.plugins = [_Conductor(), *listed_plugins(strategy)]


def listed_plugins(strategy: Strategy) -> list[BasePlugin]:
    """List ``strategy.plugins``, without those that only put the others in order."""
    return [p for p in strategy.plugins if not isinstance(p, (_Conductor, Relay))]


def _conducting(event: str) -> Callable[..., None]:
    def conduct(self: _Conductor, strategy: Strategy, **kwargs: object) -> None:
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
        """Start afresh. Pickles of 0.2.0 name this class, so it must not move."""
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


def _in_order(plugins: list[BasePlugin], event: str) -> list[BasePlugin]:
    def place(plugin: BasePlugin) -> int:
        return (
            plugin._places.get(event, 0) if isinstance(plugin, OrderFreePlugin) else 0
        )

    does_nothing = getattr(SupervisedPlugin, event)
    order = [
        plugin
        for plugin in sorted(plugins, key=place)
        if getattr(getattr(plugin, event, None), "__func__", None) is not does_nothing
    ]
    if event == "before_training_exp":
        order.append(SimpleNamespace(before_training_exp=_guard_training))
    if event == "after_training_exp":
        order.append(SimpleNamespace(after_training_exp=end_experience))
    if event in ("before_training_exp", "after_training_exp"):
        return [SimpleNamespace(**{event: partial(_run_guarded, order, event)})]
    return order


@contextmanager
def _ending_on_error(strategy: Strategy) -> Iterator[None]:
    """Leave nothing of ours in a strategy that an error or Ctrl-C has stopped."""
    try:
        yield
    except BaseException:
        end_experience(strategy)
        raise


def _run_guarded(
    plugins: list[BasePlugin], event: str, strategy: Strategy, **kwargs: object
) -> None:
    with _ending_on_error(strategy):
        for plugin in plugins:
            if hasattr(plugin, event):
                getattr(plugin, event)(strategy, **kwargs)


def _guard_training(strategy: Strategy, **kwargs: object) -> None:
    """Wrap the call that comes next, since no callback follows an error in it."""
    if not is_template_loop(strategy):
        return
    train = strategy._train_exp

    def guarded(*args: object, **kwargs: object) -> Any:
        undo.close()
        with _ending_on_error(strategy):
            return train(*args, **kwargs)

    undo = shadowed(strategy, _train_exp=guarded)


def end_experience(strategy: Strategy, **kwargs: object) -> None:
    """Let the plugins clear up."""
    strategy.plugins = listed_plugins(strategy)
    for plugin in strategy.plugins:
        if isinstance(plugin, OrderFreePlugin):
            plugin._experience_ended(strategy)
