"""What a plugin and its plain-loop twin both show of the regulariser that they hold."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor, nn

from .._stored.pickles import Attributes, VersionedPickle
from .kronecker.penalty import KroneckerPenalty
from .methods import METHODS, Method
from .regulariser import Regulariser


def method_argument(name: str) -> Any:
    """An attribute that reads and sets an argument of the regulariser's method."""

    def read(holder: RegulariserHolder) -> Any:
        return getattr(holder._regulariser.method, name)

    def write(holder: RegulariserHolder, value: Any) -> None:
        method = replace(holder._regulariser.method, **{name: value})  # which checks it
        holder._check_method(method)
        holder._regulariser.method = method

    return property(read, write)


def _fisher(holder: RegulariserHolder) -> dict[str, Tensor]:
    """A copy of F by parameter name. Of a Kronecker Fisher, it is the diagonal."""
    penalty = holder._regulariser.task_penalty
    if isinstance(penalty, KroneckerPenalty):
        return penalty.fisher()
    return holder._regulariser.statistics.buffers.export("fisher")


def _score(holder: RegulariserHolder) -> dict[str, Tensor]:
    """A copy of S by parameter name, with this task's s so far."""
    return holder._regulariser.statistics.buffers.export("score")


FISHER, SCORE = property(_fisher), property(_score)


class RegulariserHolder(VersionedPickle):
    """Reading, saving and loading. The subclass says when the regulariser acts."""

    _pickle_kind = "regulariser"
    _regulariser: Regulariser

    @property
    def importance(self) -> dict[str, Tensor]:
        """A copy of Ω's diagonal by parameter name, as of the end of the last task."""
        penalty = self._regulariser.task_penalty
        return {name: penalty.diagonal(name) for name in penalty.anchor}

    def penalty(self, model: nn.Module | None = None) -> float:
        """λ Σ Ω (θ − θ*)², and the terms of any protection.

        :param model: the weights to evaluate it at. Without it, the value is the one
            in the loss of the latest training step.
        """
        if model is None:
            return float(self._regulariser.latest_penalty)
        return self._regulariser.penalty_at(model)

    def state_dict(self) -> dict[str, Any]:
        """What has been learnt, as tensors and numbers, without the arguments."""
        return self._regulariser.state_dict()

    def load_state_dict(
        self, state: Mapping[str, Any], model: nn.Module | None = None
    ) -> None:
        """Restore what :meth:`state_dict` returned.

        :param model: checked against the state now. Without it, the model is checked
            when training starts. Its head or vocabulary may have grown.
        :raises ValueError: naming the parameter, if the state is another model's.
        """
        may_grow = () if model is None else self._growing_parameters(model)
        self._regulariser.load_state_dict(state, model, may_grow)

    def _check_method(self, method: Method) -> None:
        """Refuse arguments that this driver cannot honour."""

    def _growing_parameters(self, model: nn.Module) -> Container[int]:
        """The ``id`` of each parameter that is known to grow by itself."""
        return ()

    def _helpers_as_data(self) -> Attributes:
        regulariser = self._regulariser
        return {
            "_regulariser": {
                "method": asdict(regulariser.method),
                "state": regulariser.state_dict(),
                "is_verified": regulariser.is_verified,
            }
        }

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        data = pickled["_regulariser"]
        regulariser = Regulariser(METHODS[data["state"]["kind"]](**data["method"]))
        regulariser.load_state_dict(data["state"])
        regulariser.is_verified = data["is_verified"]
        return {"_regulariser": regulariser}
