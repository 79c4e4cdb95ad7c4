"""Refusals of a model on which a penalty would silently do nothing, or do harm."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedParameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .._base.parameters import as_real, named_parameters, tracked
from .penalties.diagonal import Penalty
from .penalties.flat_buffers import grew, leading


def _starts_with(parameter: Tensor, anchor: Tensor) -> bool:
    return torch.equal(leading(parameter.detach(), anchor).to(anchor), anchor)


def refuse_sharded(model: nn.Module) -> None:
    """Raise for a model of which each rank holds only a part."""
    for part in (*model.modules(), *model.parameters()):
        for cls in type(part).__mro__:
            if cls.__name__ in ("FullyShardedDataParallel", "FSDPModule", "DTensor"):
                raise ValueError(
                    f"sharded models are not supported, and this one has a "
                    f"{cls.__name__}: use DistributedDataParallel"
                )


def check_shapes(
    model: nn.Module,
    saved: Mapping[str, Sequence[int]],
    anchor: Mapping[str, Tensor],
    may_grow: Container[int],
) -> None:
    """Refuse a model that is not the one of a loaded state, or that one grown.

    A head or a vocabulary gains rows. A parameter that has grown in another way must
    still begin with the values that it had.

    :param may_grow: the ``id`` of each parameter that may have grown in any way.
    """
    weights, changed, fits = named_parameters(model), [], True
    for name, shape in saved.items():
        parameter = weights.get(name)
        if parameter is None:
            changed.append((name, "has no such parameter"))
            fits = False
        elif not isinstance(parameter, UninitializedParameter):
            real = as_real({name: parameter})[name]
            if list(real.shape) != list(shape):
                changed.append((name, f"has it in shape {list(real.shape)}"))
                fits &= grew(shape, real.shape) and (
                    list(real.shape[1:]) == list(shape[1:])
                    or id(parameter) in may_grow
                    or (name in anchor and _starts_with(real, anchor[name]))
                )
    if not fits:
        name, found = next((c for c in changed if c[0] not in weights), changed[0])
        raise ValueError(
            f"the loaded state is from another model: it has {name!r} in shape "
            f"{list(saved[name])}, and this model {found}"
        )


def check_protected(model: nn.Module, protected: Sequence[str]) -> None:
    """Refuse a model in which the protected weights are gone, or bypassed."""
    weights = named_parameters(model)
    remedy = "Call protect on a new regulariser, once the model has its final layers."
    if lost := [name for name in protected if name not in weights]:
        raise ValueError(
            f"protect holds {lost[0]!r}, which the model no longer has, as after "
            f"wrapping it or adding adapters. {remedy}"
        )
    training = [name for name, parameter in weights.items() if parameter.requires_grad]
    if training and not {*training} & {*protected}:
        raise ValueError(
            f"protect holds none of the weights that train, such as {training[0]!r}, "
            f"as after adding an adapter. {remedy}"
        )


def check_anchor(model: nn.Module, penalty: Penalty) -> None:
    """Refuse a model in which a held weight has been given another name."""
    weights = named_parameters(model)
    anchors = penalty.anchor
    if anchors.keys() <= weights.keys():
        return
    held = penalty.held_names(model)
    for name in filter(anchors.__contains__, held):
        anchor = anchors[name]
        if name in weights or anchor.ndim < 2 or not anchor.any():
            continue  # a vector has too few values to tell by
        for other in weights.keys() - {*held}:
            same_shape = weights[other].shape == anchor.shape
            if same_shape and _starts_with(weights[other], anchor):
                raise ValueError(
                    f"the penalty holds {name!r}, which is now called {other!r}, as "
                    f"after wrapping the model or adding adapters. Give the model its "
                    f"final layers before its first task, or start a new regulariser "
                    f"and call protect."
                )


class OptimizerWatch:
    """Notes every optimizer that steps, so that none trains a model unregularised."""

    _open: WeakSet[OptimizerWatch] = WeakSet()
    _shared_hook: RemovableHandle | None = None

    def __init__(self) -> None:
        self.regularised: Optimizer | None = None
        self.others: dict[int, Optimizer] = {}  # that stepped since the last check
        self._open.add(self)
        if OptimizerWatch._shared_hook is None:
            OptimizerWatch._shared_hook = register_optimizer_step_pre_hook(self._note)

    @classmethod
    def _note(cls, optimizer: Optimizer, *details: object) -> None:
        watches = list(cls._open)
        if not any(optimizer is watch.regularised for watch in watches):
            for watch in watches:
                watch.others[id(optimizer)] = optimizer

    def check(self, model: nn.Module) -> None:
        """Refuse other optimizers of weights that no regulariser's optimizer has."""
        others, self.others = self.others.values(), {}
        regularised = filter(None, (watch.regularised for watch in self._open))
        unwatched = _trained_by(others) - _trained_by(regularised)
        if not unwatched:
            return
        for name, parameter in tracked(model).items():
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


def _trained_by(optimizers: Iterable[Optimizer]) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter) for group in groups for parameter in group["params"]}
