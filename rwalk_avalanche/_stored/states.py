"""The format version of each kind of state, and the migrations from earlier ones.

Raise a kind's version whenever its state gains, loses or changes an entry. An older
release then refuses the state, where it would otherwise drop what it does not know.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

State = dict[str, Any]


class Stateful(Protocol):
    """A model, a plugin or a metric, as a checkpoint sees it."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> object: ...


def _regulariser_from_1(state: State) -> State:
    """Move Ω and θ* out of the running sums, and put the protection in a list."""

    def as_penalty(tensors: State) -> State:
        roots, anchor = tensors["root"], tensors["anchor"]
        return {"kind": "diagonal", "anchor": anchor, "sqrt_importance": roots}

    tensors = state["tensors"]
    protections = [state["protection"]["tensors"]] if state.get("protection") else []
    protected = {name for fields in protections for name in fields["anchor"]}
    counters = "tasks", "task_steps", "window_steps", "finite_steps"
    return {
        **{key: state[key] for key in counters},
        # Release 0.1.0 counted every parameter as used from a task's first step.
        "used": state.get("used", [*tensors["anchor"]] if state["task_steps"] else []),
        "tensors": {k: v for k, v in tensors.items() if k not in ("root", "anchor")},
        "penalties": [as_penalty(fields) for fields in (tensors, *protections)],
        "held_layers": sorted({name.rpartition(".")[0] for name in protected}),
        "task_key": state["task"],
        "chunks_seen": state["parts"],
        "shapes": state["shapes"],
        "moved_parameters": state["pulled"],
        "latest_penalty": state["penalty"],
        "lambdas": state.get("lambdas", []),
    }


def _regulariser_from_2(state: State) -> State:
    """Weigh the sum of the tasks' Kronecker Fishers, which had each times 1.5.

    A task's term is now its Fisher times a scale of its own, for which 3 / 8 is usual.
    """
    penalties = [
        {**penalty, "task_weight": 4.0} if penalty["kind"] == "kronecker" else penalty
        for penalty in state["penalties"]
    ]
    return {**state, "penalties": penalties}


def _buffer_from_1(state: State) -> State:
    """Rank the exemplars by their order, and add two entries that 0.1.0 lacked."""

    def exemplar(place: int, old: State) -> State:
        new = {"checksum": old.get("signature"), "rank": place + 0.5, **old}
        return {key: value for key, value in new.items() if key != "signature"}

    groups = [
        {
            "seen": len(group["exemplars"]),
            **group,
            "arrivals": 1,
            "exemplars": [exemplar(*pair) for pair in enumerate(group["exemplars"])],
        }
        for group in state["groups"]
    ]
    return {**state, "groups": groups}


def _with_arrivals(state: State) -> State:
    """Say that it is unknown which samples the exemplars came with."""
    groups = [
        {**group, "exemplars": [{"arrival": None, **e} for e in group["exemplars"]]}
        for group in state["groups"]
    ]
    return {**state, "groups": groups}


def _with_chunks_seen(state: State) -> State:
    """Rename ``parts``, the count of an online task's chunks."""
    return {"chunks_seen" if key == "parts" else key: state[key] for key in state}


def _checkpoint_from_1(state: State) -> State:
    """Say that the time of training alone is unknown."""
    return {**state, "training_seconds": None}


# For each kind, the function from version 1 to 2, then from 2 to 3, and so on.
_MIGRATIONS: dict[str, list[Callable[[State], State]]] = {
    "RWalkPlugin": [_regulariser_from_1, _regulariser_from_2],
    "EWCPlusPlusPlugin": [_regulariser_from_1, _regulariser_from_2],
    "PathIntegralPlugin": [_regulariser_from_1, _regulariser_from_2],
    "PerClassBuffer": [_buffer_from_1, _with_arrivals],
    "ExemplarReplayPlugin": [_with_chunks_seen],
    "GaussianReplayPlugin": [_with_chunks_seen],
    "LossMaskPlugin": [_with_chunks_seen],
    "rwalk_metrics": [_with_chunks_seen],
    "capacity_metrics": [],
    "ExemplarMemory": [_with_arrivals],
    "GaussianMemory": [],
    "AccuracyMatrix": [],
    "solved head": [],
    "rwalk-bench checkpoint": [_checkpoint_from_1],
    "rwalk-bench reference": [],
}


def format_header(kind: str) -> State:
    """Make the entries that say what a state is of, and which format it has."""
    return {"kind": kind, "format_version": len(_MIGRATIONS[kind]) + 1}


def upgraded(state: State, kind: str) -> State:
    """Make a copy of ``state`` in today's format.

    :raises ValueError: for a state of another kind, or from a later release.
    """
    if state.get("kind") != kind:
        raise ValueError(
            f"cannot load this state into {kind}: its kind is {state.get('kind')!r}"
        )
    newest, version = format_header(kind)["format_version"], state.get("format_version")
    if version not in range(1, newest + 1):
        raise ValueError(
            f"cannot load this state into {kind}: its format_version is {version!r}, "
            f"and this release reads up to {newest}"
        )
    result = dict(state)
    for migrate in _MIGRATIONS[kind][state["format_version"] - 1 :]:
        result = migrate(result)
    return {**result, **format_header(kind)}
