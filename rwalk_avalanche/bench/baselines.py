"""The table's methods on a user's own model, ready for ``compare``."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate

from .. import InMemoryPlugin
from .._base.checks import check_choice, check_count
from .engine.plan import Space
from .engine.search import log_range
from .method import Method
from .methods import METHODS, MethodSettings, build_strategy

Setup = Callable[..., Mapping[str, Any]]

_RATES = 1e-4, 0.1  # wide enough for Adam and for SGD
_NAME = re.compile("(?P<method>.*?)(?P<k>-k)?(?P<h>-h)?(?P<g>-g)?")


def baselines(
    setup: Setup,
    names: Iterable[str],
    *,
    head: str,
    exemplars: int = 0,
    search: Space | None = None,
) -> dict[str, Method]:
    """Make known methods for :func:`compare`, with equal memory, steps and searches.

    An epoch of each has as many steps as the task's own samples fill, whatever it
    replays. Each searches ``search``, and its own λ if it has one.

    :param setup: is given the settings of ``search``, and returns new keyword arguments
        of ``Naive``: the model, the optimizer, the batch size, the epochs and so on.
    :param names: of ``vanilla``, ``ewc``, ``pi``, ``rwalk``, ``rwalk+lwf``,
        ``builtin``, ``lwf``, ``icarl``, ``icarl-hb1``, ``er-ace``, ``der++`` and
        ``gdumb``. The first seven take the endings ``-k`` for the Kronecker Fisher (if
        they have a Fisher), ``-h`` for a solved head and ``-g`` for Gaussian replay, in
        that order.
    :param head: ``"single"`` or ``"multi"``, as you give it to :func:`compare`.
    :param exemplars: the stored samples of each class. Gaussians get as much room.
    :param search: as for :class:`Method`. By default it is ``lr``, from 0.0001 to 0.1.
    :return: a :class:`Method` for each, by its name in tables.

    Example::

        def setup(lr):
            model = SimpleMLP(input_size=64)
            optimizer = torch.optim.Adam(model.parameters(), lr)
            return dict(model=model, optimizer=optimizer, train_mb_size=32)

        methods = baselines(setup, ["rwalk", "er-ace"], head="single", exemplars=10)
        print(compare(methods, benchmark, head="single", trials=2))
    """
    check_choice("head", head, ("single", "multi"))
    exemplars = check_count("exemplars", exemplars)
    if not callable(setup) or isinstance(names, str):
        raise ValueError("baselines needs a function, and a list of names")
    shared = {"lr": log_range(*_RATES)} if search is None else search
    methods = {}
    for name in names:
        row = _parse(name, head, exemplars)
        space = {**shared, "lambda": log_range(*row.lambdas)} if row.lambdas else shared
        make = partial(_make_strategy, setup, row)
        methods[row.name] = Method(make, {"exemplars": exemplars}, space)
    return methods


def _parse(name: str, head: str, exemplars: int) -> MethodSettings:
    match = _NAME.fullmatch(str(name).lower())
    if not match or match["method"] not in METHODS:
        raise ValueError(f"there is no method {name!r}: choose of {', '.join(METHODS)}")
    row = MethodSettings(
        method=match["method"],
        head=head,
        exemplars=exemplars,
        fisher="kronecker" if match["k"] else None,
        solved_head=bool(match["h"]),
        gaussians=bool(match["g"]),
    )
    row.check()
    return row


def _make_strategy(
    setup: Setup, row: MethodSettings, exemplars: int, **settings: Any
) -> SupervisedTemplate:
    row = replace(row, exemplars=exemplars, strength=settings.pop("lambda", None))
    given = setup(**settings)
    if not isinstance(given, Mapping):
        raise ValueError(f"setup must return a mapping of arguments, got {given!r}")
    plugins = list(given.get("plugins") or ())
    batches = next((p for p in plugins if InMemoryPlugin in type(p).__mro__), None)
    if batches is None:
        batches = InMemoryPlugin()
        plugins.append(batches)
    if batches.steps is None:
        plugins.append(_EqualSteps(batches))
    defaults = {"evaluator": EvaluationPlugin(collect_all=False), "eval_mb_size": None}
    return build_strategy(row, **{**defaults, **given, "plugins": plugins})


class _EqualSteps(SupervisedPlugin):
    """Makes an epoch as long as it would be without any replay."""

    def __init__(self, batches: InMemoryPlugin) -> None:
        super().__init__()
        self._batches = batches

    def before_training_exp(
        self, strategy: SupervisedTemplate, **kwargs: object
    ) -> None:
        samples = len(strategy.experience.dataset)
        self._batches.steps = max(1, math.ceil(samples / strategy.train_mb_size))
