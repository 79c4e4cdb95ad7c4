"""The table of methods: what each is called, how it is built, and what it searches.

A new method is one entry of ``METHODS``. Nothing here loads torch until it builds one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import rwalk_avalanche as rw

if TYPE_CHECKING:
    from avalanche.core import BasePlugin
    from avalanche.training.templates import SupervisedTemplate

KRONECKER_LAMBDAS = 0.003, 3.0  # the range to search, in place of a diagonal's
_SAMPLES_IN_A_GAUSSIAN = 18  # the room that one takes at the default rank


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    """What a method is built from. None stands for the default, or for no such setting.

    :ivar method: a key of ``METHODS``.
    :ivar strength: λ, the weight of a penalty or of distillation.
    :ivar exemplars: the stored samples of each class. Gaussians get as much room.
    """

    method: str
    head: str
    strength: float | str | None = None
    alpha: float | None = None
    delta_t: int | None = None
    fisher: str | None = None
    exemplars: int = 0
    selection: str | None = None
    mixing: str | None = None
    repeats: int | str | None = None
    eps: float | None = None
    gaussians: bool | None = None
    solved_head: bool | None = None

    @property
    def entry(self) -> Entry:
        return JOINT if self.method == "joint" else METHODS[self.method]

    @property
    def name(self) -> str:
        """Name the row: -K is Kronecker, -H a solved head, and -S or -G replay."""
        name = self.entry.name
        if self.fisher == "kronecker":
            name += "-K"
        if self.solved_head:
            name += "-H"
        if self.gaussians:
            name += "-G"
        elif self.exemplars and not self.entry.needs_exemplars:
            name += "-S"
        return name

    @property
    def lambdas(self) -> tuple[float, float] | None:
        """Give the range in which to search λ, if the method has one."""
        return KRONECKER_LAMBDAS if self.fisher == "kronecker" else self.entry.lambdas

    @property
    def replays(self) -> bool:
        return bool(self.exemplars or self.gaussians)

    @property
    def loss_mask(self) -> str:
        """Say what the loss covers: the ``task``, the classes ``seen``, or ``none``."""
        if self.entry.loss_covers:
            return self.entry.loss_covers
        return "seen" if self.head == "single" and self.replays else "task"

    def check(self) -> None:
        """Refuse settings that do not go together."""
        entry, is_single = self.entry, self.head == "single"
        if entry.needs_exemplars and not (is_single and self.exemplars):
            raise ValueError(f"{self.method} needs a single head, and exemplars")
        if entry.needs_exemplars and (self.gaussians or self.solved_head):
            raise ValueError(f"{self.method} takes no Gaussians and no solved head")
        if self.solved_head and not is_single:
            raise ValueError("a solved head needs a single head")
        if self.fisher and "fisher" not in entry.settings:
            raise ValueError(f"{self.method} has no Fisher to factor")

    def given(self, *names: str) -> dict[str, Any]:
        """Give those of these settings that are set, as keyword arguments."""
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}


class Parts(NamedTuple):
    """What a method adds to a strategy, and the strategy's class if it is not Naive."""

    plugins: Sequence[BasePlugin] = ()
    criterion: Callable[..., object] | None = None
    strategy: Callable[..., SupervisedTemplate] | None = None


class Entry(NamedTuple):
    """One method.

    :ivar lambdas: the ends of the range in which to search λ, if it has one.
    :ivar settings: those of :class:`MethodSettings` that it has, besides λ.
    :ivar needs_exemplars: whether it is a way of replaying, whose parts include the
        memory. Any other method gets ``ExemplarReplayPlugin`` if it has exemplars.
    :ivar loss_covers: for a method with a loss of its own, ``"seen"`` or ``"none"``.
    :ivar can_resume: whether the states of its plugins are all that it remembers.
    """

    name: str
    build: Callable[[MethodSettings], Parts]
    lambdas: tuple[float, float] | None = None
    settings: tuple[str, ...] = ()
    needs_exemplars: bool = False
    loss_covers: str = ""
    can_resume: bool = True


def _regulariser(kind: Callable[..., BasePlugin], row: MethodSettings) -> Parts:
    options = row.given(*row.entry.settings)
    if "alpha" in options:
        options["ewc_alpha"] = options.pop("alpha")
    return Parts([kind(row.strength, **options)])


def _built_in(row: MethodSettings) -> Parts:
    from avalanche.training.plugins import RWalkPlugin

    return _regulariser(RWalkPlugin, row)


def _rivals() -> Any:
    from . import rivals

    return rivals


def _lwf(row: MethodSettings) -> Parts:
    return Parts([_rivals().LwF(row.strength, by_task=row.loss_mask == "task")])


def _rwalk_and_lwf(row: MethodSettings) -> Parts:
    distillation = _rivals().LwF(1, by_task=row.loss_mask == "task")
    return Parts([*_regulariser(rw.RWalkPlugin, row).plugins, distillation])


def _icarl(row: MethodSettings, by_nearest_mean: bool) -> Parts:
    options = row.given("selection", "repeats")
    replay = rw.ExemplarReplayPlugin(row.exemplars, mixing="pooled", **options)
    plugins = [replay, _rivals().NearestMean(replay)] if by_nearest_mean else [replay]
    return Parts(plugins, criterion=_rivals().ICaRLLoss())


def _er_ace(row: MethodSettings) -> Parts:
    return Parts(strategy=partial(_rivals().AsymmetricReplay, per_class=row.exemplars))


def _der(row: MethodSettings) -> Parts:
    kind = partial(_rivals().DarkReplay, per_class=row.exemplars, alpha=row.strength)
    return Parts(strategy=kind)


_WINDOW = "alpha", "delta_t"
_RWALK = *_WINDOW, "fisher", "eps"
_ICARL = partial(Entry, needs_exemplars=True, loss_covers="seen")
_OWN_BUFFER = partial(Entry, needs_exemplars=True, can_resume=False)

METHODS = {
    "vanilla": Entry("Vanilla", lambda row: Parts()),
    "ewc": Entry(
        "EWC++",
        lambda row: _regulariser(rw.EWCPlusPlusPlugin, row),
        lambdas=(0.3, 1e6),
        settings=(*_WINDOW, "fisher"),
    ),
    "pi": Entry(
        "PI",
        lambda row: _regulariser(rw.PathIntegralPlugin, row),
        lambdas=(0.001, 10.0),
        settings=("eps",),
    ),
    "rwalk": Entry(
        "RWalk", lambda row: _regulariser(rw.RWalkPlugin, row), (0.01, 10.0), _RWALK
    ),
    "rwalk+lwf": Entry(
        "RWalk+LwF", _rwalk_and_lwf, (0.01, 10.0), _RWALK, can_resume=False
    ),
    "icarl-hb1": _ICARL("iCaRL-hb1", partial(_icarl, by_nearest_mean=False)),
    "icarl": _ICARL("iCaRL", partial(_icarl, by_nearest_mean=True)),
    "builtin": Entry(
        "Built-in RWalk", _built_in, (0.01, 10.0), _WINDOW, can_resume=False
    ),
    "lwf": Entry("LwF", _lwf, (0.03, 30.0), can_resume=False),
    "er-ace": _OWN_BUFFER("ER-ACE", _er_ace, loss_covers="none"),
    "der++": _OWN_BUFFER("DER++", _der, (0.01, 10.0), loss_covers="none"),
    "gdumb": _OWN_BUFFER("GDumb", lambda row: Parts([_rivals().GDumb(row.exemplars)])),
}
JOINT = Entry("Joint", lambda row: Parts(), loss_covers="none")  # the reference masks
PAPER_METHODS = ["vanilla", "ewc", "pi", "rwalk", "icarl-hb1", "icarl", "builtin"]


def build_strategy(
    row: MethodSettings,
    *,
    plugins: Sequence[BasePlugin] | None = None,
    masks_loss: bool = True,
    **arguments: Any,
) -> SupervisedTemplate:
    """Make the method's strategy.

    :param plugins: go after the method's own.
    :param masks_loss: False for a model whose heads keep the tasks apart themselves.
    :param arguments: the other keyword arguments of ``Naive``.
    """
    from avalanche.training import Naive

    parts = row.entry.build(row)
    added = list(parts.plugins)
    if row.replays and not row.entry.needs_exemplars:
        added.append(_memory(row))
    if row.solved_head:
        added.append(rw.SolvedHeadPlugin())
    if masks_loss and not row.entry.loss_covers:
        has_one_softmax = row.loss_mask == "seen" or row.solved_head
        added.append(rw.LossMaskPlugin("single" if has_one_softmax else "multi"))
    if parts.criterion is not None:
        arguments["criterion"] = parts.criterion
    return (parts.strategy or Naive)(plugins=[*added, *(plugins or ())], **arguments)


def _memory(row: MethodSettings) -> BasePlugin:
    if not row.gaussians:
        options = row.given("selection", "mixing", "repeats")
        return rw.ExemplarReplayPlugin(row.exemplars, **options)
    if not row.exemplars:
        return rw.GaussianReplayPlugin()
    if row.exemplars < 2:
        raise ValueError("a Gaussian takes the room of at least 2 exemplars")
    parts = max(1, row.exemplars // _SAMPLES_IN_A_GAUSSIAN)
    return rw.GaussianReplayPlugin(parts, rank=row.exemplars // parts - 2)
