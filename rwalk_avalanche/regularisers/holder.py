"""All that a plugin and its plain-loop twin have in common."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._base.samples import Samples
from .._stored.pickles import Attributes, VersionedPickle
from .._stored.states import State
from .methods import METHODS, RegularisationMethod
from .regulariser import Regulariser
from .session import TaskSession


class RegulariserHolder(VersionedPickle):
    """Reads, saves and loads a regulariser. The subclass says when it acts."""

    _pickle_kind = "regulariser"

    def _set_method(self, method: RegularisationMethod) -> None:
        self._check_method(method)
        self._regulariser = Regulariser(method)
        self._session = TaskSession(self._regulariser)

    def _new_session(self, may_grow: Container[int] = ()) -> TaskSession:
        """Free all that the session holds, and put a new one in its place."""
        self._session.release()
        self._session.forget_earlier_weights()
        self._session = TaskSession(self._regulariser, may_grow)
        return self._session

    def _protect(self, samples: Samples, strength: float | None) -> None:
        self._regulariser.protect(samples, strength)
        self._session.unbind()
        self._session.hold_layers(samples.model)

    @property
    def importance(self) -> dict[str, Tensor]:
        """Copy Ω's diagonal by parameter name, as of the end of the last task."""
        penalty = self._regulariser.task_penalty
        return {name: penalty.diagonal(name) for name in penalty.anchor}

    @torch.no_grad()
    def penalty(self, model: nn.Module | None = None) -> float:
        """Give λ Σ Ω (θ − θ*)², plus the terms of any protection.

        :param model: the weights to evaluate it at. Without it, the value is the one
            in the loss of the latest training step.
        """
        if model is None:
            return float(self._regulariser.latest_penalty)
        terms = self._regulariser.terms()
        return sum((weight * penalty.value(model) for penalty, weight in terms), 0.0)

    def state_dict(self) -> State:
        """Give what has been learnt, as tensors and numbers, without the arguments."""
        return self._regulariser.state_dict()

    def load_state_dict(self, state: State, model: nn.Module | None = None) -> None:
        """Restore what :meth:`state_dict` returned.

        :param model: checked against the state now. Without it, the model is checked
            when training starts. Its head or vocabulary may have grown.
        :raises ValueError: naming the parameter, if the state is another model's.
        """
        may_grow = () if model is None else self._growing_parameters(model)
        self._session.load_state_dict(state, model, may_grow)

    def _check_method(self, method: RegularisationMethod) -> None:
        """Refuse arguments that this driver cannot honour."""

    def _growing_parameters(self, model: nn.Module) -> Container[int]:
        """Give the ``id`` of each parameter that is known to grow by itself."""
        return ()

    def _helpers_as_data(self) -> Attributes:
        regulariser = self._regulariser
        data = {
            "method": asdict(regulariser.method),
            "state": regulariser.state_dict(),
            "is_verified": regulariser.is_verified,
        }
        return {"_regulariser": data, "_session": None}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        data = pickled["_regulariser"]
        regulariser = Regulariser(METHODS[data["state"]["kind"]](**data["method"]))
        regulariser.load_state_dict(data["state"], None)
        regulariser.is_verified = data["is_verified"]
        return {"_regulariser": regulariser, "_session": TaskSession(regulariser)}


def _argument(name: str) -> Any:
    """Make an attribute that reads and sets an argument of the method."""

    def read(holder: RegulariserHolder) -> object:
        return getattr(holder._regulariser.method, name)

    def write(holder: RegulariserHolder, value: Any) -> None:
        method = replace(holder._regulariser.method, **{name: value})  # which checks it
        holder._check_method(method)
        holder._regulariser.method = method

    return property(read, write)


class HasFisher(RegulariserHolder):
    """The attributes of EWC++."""

    ewc_lambda = _argument("strength")
    ewc_alpha = _argument("alpha")
    delta_t = _argument("delta_t")

    @property
    def fisher(self) -> dict[str, Tensor]:
        """Copy F by parameter name. Of a Kronecker Fisher, it is the diagonal."""
        regulariser = self._regulariser
        curvature = regulariser.method.curvature
        return curvature.fisher(regulariser.task_penalty, regulariser.statistics)


class HasScore(RegulariserHolder):
    """The attributes that RWalk adds to those of EWC++."""

    eps = _argument("eps")

    @property
    def score(self) -> dict[str, Tensor]:
        """Copy S by parameter name, with this task's s so far."""
        return self._regulariser.statistics.buffers.export("score")


class HasPathIntegral(HasScore):
    """The attributes of the path integral."""

    si_lambda = _argument("strength")
