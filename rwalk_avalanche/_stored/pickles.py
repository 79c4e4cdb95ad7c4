"""Pickles that name public classes only, and the migrations from earlier ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from .states import format_header

Attributes = dict[str, Any]
Named = TypeVar("Named")


def public(thing: Named) -> Named:
    """Make pickles name it as users import it, so that its file can move."""
    thing.__module__ = __name__.partition(".")[0]
    return thing


class VersionedPickle:
    """Pickles its attributes, with plain data in place of its private helpers."""

    _pickle_kind: ClassVar[str]

    def _helpers_as_data(self) -> Attributes:
        """Give what to pickle in place of each attribute that holds a private class."""
        return {}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        """Undo :meth:`_helpers_as_data`."""
        return {}

    def __getstate__(self) -> Attributes:
        version = len(_MIGRATIONS[self._pickle_kind]) + 1
        return {**vars(self), **self._helpers_as_data(), "format_version": version}

    def __setstate__(self, pickled: Attributes) -> None:
        pickled, migrations = dict(pickled), _MIGRATIONS[self._pickle_kind]
        version = pickled.pop("format_version", 1)
        if version > len(migrations) + 1:
            raise ValueError(
                f"cannot unpickle this {type(self).__name__}: its format_version is "
                f"{version}, and this release reads up to {len(migrations) + 1}"
            )
        pickled.pop("_latest_event", None)  # version 1 of every plugin had it
        for migrate in migrations[version - 1 :]:
            migrate(pickled)
        vars(self).update(pickled)
        vars(self).update(self._helpers_from_data(pickled))


def _regulariser_from_1(pickled: Attributes) -> None:
    names = {
        "ewc_lambda": "strength",
        "si_lambda": "strength",
        "ewc_alpha": "alpha",
        "delta_t": "delta_t",
        "eps": "eps",
        "_fisher_kind": "fisher",
        "_fisher_samples": "fisher_samples",
    }
    state = pickled.pop("_saved")
    arguments = {
        "RWalkPlugin": names.keys() - {"si_lambda"},
        "EWCPlusPlusPlugin": names.keys() - {"si_lambda", "eps"},
        "PathIntegralPlugin": {"si_lambda", "eps"},
    }[state["kind"]]
    pickled.pop("_inner_steps", None)
    pickled["_regulariser"] = {
        "method": {names[old]: pickled.pop(old) for old in arguments},
        "state": state,
        "is_verified": pickled.pop("_verified"),
    }


def _mask_from_1(pickled: Attributes) -> None:
    pickled["_chunks_seen"] = pickled.pop("_parts")


def _mixer_from_1(pickled: Attributes) -> None:
    pickled.pop("_table")
    pickled["_balance"] = {"counts": pickled.pop("_counts")}
    pickled["_chunks_seen"] = pickled.pop("_parts")
    pickled["_remembered_with"] = None


def _exemplar_replay_from_1(pickled: Attributes) -> None:
    _mixer_from_1(pickled)
    pickled.setdefault("_task_counts", {})  # release 0.1.0 lacked it


def _gaussian_replay_from_1(pickled: Attributes) -> None:
    _mixer_from_1(pickled)
    for name in "_shape", "_on_device", "_hooks", "_real_batch", "_replaying":
        del pickled[name]
    del pickled["_added"], pickled["_added_output"]
    pickled["_store"] = {"components": pickled.pop("parts"), **pickled.pop("_classes")}
    pickled["_task_counts"] = {}
    del pickled["rank"]


def _buffer_from_1(pickled: Attributes) -> None:
    def exemplar(place: int, old: Any) -> Attributes:
        fields = {**vars(old), "rank": place + 0.5}
        fields["checksum"] = fields.pop("transformed_signature", None)
        return fields

    seen = pickled.pop("_seen", {})
    pickled["_store"] = {
        "per_class": pickled.pop("per_class"),
        "total": pickled.pop("_total"),
        "groups": {
            key: {
                "exemplars": [exemplar(*pair) for pair in enumerate(group)],
                "seen": seen.get(key, len(group)),
                "arrivals": 1,
            }
            for key, group in pickled.pop("_groups").items()
        },
    }


def _in_memory_from_1(pickled: Attributes) -> None:
    del pickled["_decoder"], pickled["_warned"]


def _metrics_from_1(pickled: Attributes) -> None:
    header = {**format_header("rwalk_metrics"), "format_version": 1}
    pickled["_history"] = {**header, **vars(pickled["_history"])}
    pickled.update(_tallies={}, _rows_by_weights=None, _column=0)


# For each kind, the function that takes its attributes from version 1 to 2, and so on.
_MIGRATIONS: dict[str, list[Callable[[Attributes], None]]] = {
    "regulariser": [_regulariser_from_1],
    "mask": [_mask_from_1],
    "exemplar replay": [_exemplar_replay_from_1],
    "Gaussian replay": [_gaussian_replay_from_1],
    "buffer": [_buffer_from_1],
    "in memory": [_in_memory_from_1],
    "metrics": [_metrics_from_1],
    "exemplar memory": [],
    "Gaussian memory": [],
    "accuracy matrix": [],
    "solved head": [],
}
