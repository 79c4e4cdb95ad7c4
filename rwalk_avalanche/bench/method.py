"""A method of a comparison, and a strategy of it that no other run shares."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from avalanche.core import BasePlugin
from avalanche.evaluation import Metric
from avalanche.logging import BaseLogger, InteractiveLogger
from avalanche.training.storage_policy import ExemplarsBuffer
from avalanche.training.templates import BaseTemplate, SupervisedTemplate
from torch import nn

from .._base.checksums import tensors_checksum
from .._base.parameters import as_real
from .._stored.pickles import public
from .engine.search import checked_space

MakeStrategy = Callable[..., SupervisedTemplate]

# What training changes, besides tensors.
_STATEFUL = (BasePlugin, ExemplarsBuffer, Metric, torch.optim.Optimizer)


@public
@dataclass(frozen=True)
class Method:
    """A function that returns a new strategy, with the settings that it is called with.

    The settings stand by name in the result's ``config`` and in tables, and
    ``resume=True`` reuses a run only if they are the same.

    :param make: takes the settings as keyword arguments.
    :param settings: numbers, strings and lists of them, by name.
    :param search: more settings, which :func:`compare` chooses on validation data. Each
        has a list or array of values, or a distribution of ``optuna.distributions``.

    Example::

        def make(fisher, ewc_lambda):
            rwalk = RWalkPlugin(ewc_lambda, fisher=fisher)
            return make_strategy(plugins=[rwalk, LossMaskPlugin()], train_epochs=4)

        method = Method(make, {"fisher": "kronecker"}, {"ewc_lambda": [0.01, 0.1, 1]})
        results = compare({"RWalk": method}, benchmark, head="multi")
        print(results)
        assert results[0]["average_accuracy"] > 0.85
    """

    make: MakeStrategy
    settings: Mapping[str, Any] = field(default_factory=dict)
    search: Mapping[str, Any] = field(default_factory=dict)


def as_method(name: object, given: Any) -> Method:
    """Check a method. A bare function becomes one without settings."""
    method = given if isinstance(given, Method) else Method(given)
    if not isinstance(name, str) or not callable(method.make):
        raise ValueError(f"{name!r} must name a function that returns a new strategy")
    if not isinstance(method.settings, Mapping):
        raise ValueError(f"the settings of {name!r} must be a mapping from names")
    method = replace(method, search=checked_space(name, method.search))
    if both := sorted(method.settings.keys() & method.search.keys()):
        raise ValueError(
            f"{name!r} has {both[0]!r} both in its settings and its search"
        )
    return method


@contextmanager
def new_strategy(method: Method) -> Iterator[SupervisedTemplate]:
    """Make one run's strategy, without a progress bar of its own.

    Frozen layers may come from outside the function. Their buffers are put back after
    the block.

    :raises ValueError: if training would change anything else from outside.
    """
    older = gc.get_objects()  # while these are held, no new object has their id
    strategy = method.make(**deepcopy(dict(method.settings)))
    if not _is_a(strategy, BaseTemplate) or not hasattr(strategy, "evaluator"):
        raise ValueError(f"its function returned {strategy!r}, which is not a strategy")
    parts = _parts(strategy)
    shared = [parts[key] for key in parts.keys() & map(id, older)]
    del older
    weights = [part for part in shared if isinstance(part, nn.Parameter)]
    changing: list[Any] = [weight for weight in weights if weight.requires_grad]
    changing += [p for p in shared if _is_a(p, *_STATEFUL)]
    if changing or strategy.clock.train_iterations:
        _refuse(type(changing[0]).__name__ if changing else "training")
    layers = (part for part in shared if isinstance(part, nn.Module))
    buffers = [
        (buffer, buffer.clone()) for layer in layers for buffer in layer.buffers(False)
    ]
    checksum = _checksum(weights)
    loggers = strategy.evaluator.loggers
    strategy.evaluator.loggers = [
        o for o in loggers if type(o) is not InteractiveLogger
    ]
    try:
        yield strategy
    finally:
        for buffer, values in buffers:
            buffer.data = values
    if _checksum(weights) != checksum:
        _refuse("frozen Parameter, which training has changed")


def _is_a(part: object, *kinds: type) -> bool:
    """Do as ``isinstance``, which refuses those of Avalanche's that are protocols."""
    return any(kind in type(part).__mro__ for kind in kinds)


def _checksum(weights: list[nn.Parameter]) -> str:
    return tensors_checksum(
        as_real({str(i): w for i, w in enumerate(weights)}).values()
    )


def _refuse(what: str) -> None:
    raise ValueError(
        f"its function must return a new, untrained strategy with a new model and "
        f"plugins each time, and its runs would share a {what}"
    )


def _parts(strategy: SupervisedTemplate) -> dict[int, Any]:
    """Find what the strategy holds through its plugins, layers and containers."""
    found: dict[int, Any] = {}
    waiting: list[Any] = [strategy]
    while waiting:
        part = waiting.pop()
        if id(part) in found or _is_a(part, BaseLogger):
            continue
        found[id(part)] = part
        if isinstance(part, (dict, list, tuple)):
            waiting += part.values() if isinstance(part, dict) else part
        elif _is_a(part, BaseTemplate, nn.Module, *_STATEFUL):
            waiting += vars(part).values()
    return found
