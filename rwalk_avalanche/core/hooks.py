"""Hooks that stay on a model for the length of a task."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.jit import ScriptModule
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .parameters import tracked, unwrap


class Hook:
    """A module's hook. In a copy or a pickle of the model, it does nothing."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> Any:
        return partial, (sys.audit, "rwalk_avalanche.hook")


def shadowed(owner: Any, **attributes: Any) -> ExitStack:
    """Give the object itself these attributes, until the result is closed."""
    undo, own_attributes = ExitStack(), vars(owner)
    for name, value in attributes.items():
        if name in own_attributes:
            undo.callback(own_attributes.__setitem__, name, own_attributes[name])
        else:
            undo.callback(own_attributes.pop, name, None)
        own_attributes[name] = value
    return undo


class CopyAlarm:
    """Calls a function when it is deep-copied or pickled. The copy is an empty dict."""

    def __init__(self, on_copy: Callable[[], None]) -> None:
        self._on_copy = on_copy

    def __reduce__(self) -> Any:
        self._on_copy()
        return OrderedDict, ()  # which torch.load takes with weights_only


def watch_saving_and_loading(
    model: nn.Module,
    on_save: Callable[[], CopyAlarm | None],
    on_load: Callable[[], None],
) -> ExitStack:
    """Call these at the model's ``state_dict`` and ``load_state_dict``.

    :param on_save: may return an alarm, which then goes with the state's metadata.
    """

    def save(module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
        if alarm := on_save():
            metadata["rwalk_avalanche"] = alarm

    hooks, bare = ExitStack(), unwrap(model)
    if not isinstance(bare, ScriptModule):  # which takes no hooks
        saving, loading = Hook(save), Hook(lambda *_: on_load())
        hooks.enter_context(bare.register_state_dict_post_hook(saving))
        hooks.enter_context(bare.register_load_state_dict_post_hook(loading))
    return hooks


class OptimizerWatch:
    """Notes every optimizer that steps, so that none trains a model unregularised."""

    _open: WeakSet[OptimizerWatch] = WeakSet()
    _shared_hook: Any = None

    def __init__(self) -> None:
        self.own: Optimizer | None = None
        self.others: dict[int, Optimizer] = {}  # that stepped since the last check
        self._open.add(self)
        if OptimizerWatch._shared_hook is None:
            OptimizerWatch._shared_hook = register_optimizer_step_pre_hook(self._note)

    @classmethod
    def _note(cls, optimizer: Optimizer, *details: Any) -> None:
        watches = list(cls._open)
        if not any(optimizer is watch.own for watch in watches):
            for watch in watches:
                watch.others[id(optimizer)] = optimizer

    def check(self, model: nn.Module) -> None:
        """Refuse other optimizers of weights that no regulariser's optimizer has."""
        others, self.others = self.others.values(), {}
        watched = _held_by(watch.own for watch in self._open if watch.own is not None)
        unwatched = _held_by(others) - watched
        for name, parameter in tracked(model).items() if unwatched else ():
            if id(parameter) in unwatched:
                raise ValueError(
                    f"a second optimizer trains {name!r}, which gets no penalty. Put "
                    f"all weights in one optimizer, or give each optimizer a "
                    f"regulariser of its own: RWalk(part).task(optimizer)"
                )

    def close(self) -> None:
        """Stop watching."""
        self._open.discard(self)
        if not self._open and self._shared_hook is not None:
            self._shared_hook.remove()
            OptimizerWatch._shared_hook = None


def _held_by(optimizers: Iterable[Optimizer]) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter) for group in groups for parameter in group["params"]}
