"""Exemplars by class, within a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from ..core.checks import check_count
from ..core.labels import TaskClass
from .exemplars import Exemplar

_GOLDEN_RATIO = (5**0.5 - 1) / 2
# repeats="auto" is (new samples a class / exemplars a class) to this power.
AUTO_REPEATS_POWER = 0.5
CopySample = Callable[[int], Exemplar]  # from an index among a class's new samples


def automatic_repeats(new: Iterable[float], stored: Iterable[float]) -> int:
    """How often each exemplar is in the pool, from the sizes of the classes."""
    return max(1, round((fmean(new) / fmean(stored)) ** AUTO_REPEATS_POWER))


class Group(NamedTuple):
    """One class. It is replaced, and never changed."""

    exemplars: Sequence[Exemplar] = ()  # best first
    seen: int = 0  # the samples that they were chosen from
    arrivals: int = 0  # the experiences that those came in

    def without(self, comes_again: Callable[[Exemplar], bool], seen: int) -> Group:
        """Without the exemplars of an experience that brings ``seen`` samples again."""
        others = [own for own in self.exemplars if not comes_again(own)]
        if len(others) == len(self.exemplars):
            return self
        return Group(others, max(len(others), self.seen - seen), self.arrivals - 1)

    def with_ranked(
        self, best: Sequence[int], copy: CopySample, seen: int, quota: int
    ) -> Group:
        """With the ``best`` of ``seen`` new samples, each experience getting its share.

        The best of each experience come before the second best of any. Multiples of
        the golden ratio break the ties, which spreads the exemplars over a long stream.
        """
        offset = (0.5 + self.arrivals * _GOLDEN_RATIO) % 1
        old: list[Any] = [(exemplar.rank, exemplar) for exemplar in self.exemplars]
        new = [(place + offset, index) for place, index in enumerate(best)]
        kept = sorted([*old, *new], key=lambda pair: pair[0])[:quota]
        exemplars = [
            own if isinstance(own, Exemplar) else replace(copy(own), rank=rank)
            for rank, own in kept
        ]
        return Group(exemplars, self.seen + seen, self.arrivals + 1)

    def with_uniform(self, order: Sequence[int], copy: CopySample, seen: int) -> Group:
        """With the picks of ``ranking.uniform_merge`` among ``seen`` new samples."""
        picks = (copy(i) if i < seen else self.exemplars[i - seen] for i in order)
        exemplars = [replace(own, rank=place + 0.5) for place, own in enumerate(picks)]
        return Group(exemplars, self.seen + seen, self.arrivals + 1)


class ExemplarStore:
    """A group for each (task label, class label). A shrinking quota drops the last.

    :param per_class: the most exemplars of one class.
    :param total: the most exemplars in all, shared evenly among the classes.
    """

    def __init__(self, per_class: int | None, total: int | None) -> None:
        if per_class is None and total is None:
            raise ValueError("give per_class or max_size: both are None")
        self.per_class = (
            per_class if per_class is None else check_count("per_class", per_class)
        )
        self.total = total if total is None else check_count("max_size", total)
        self.groups: Mapping[TaskClass, Group] = {}

    def exemplars(self) -> list[Exemplar]:
        """All of them, class by class and best first."""
        return [own for group in self.groups.values() for own in group.exemplars]

    def quotas(self, classes: Iterable[TaskClass]) -> dict[TaskClass, int]:
        """Each class's budget. A remainder of the total goes to the earliest."""
        keys, quotas = list(dict.fromkeys(classes)), {}
        for place, key in enumerate(keys):
            limits = [] if self.per_class is None else [self.per_class]
            if self.total is not None:
                share, remainder = divmod(self.total, len(keys))
                limits.append(share + (place < remainder))
            quotas[key] = min(limits)
        return quotas

    def keep(self, groups: Mapping[TaskClass, Group]) -> None:
        """Hold these groups in place of all others, each within its quota."""
        self.groups = {
            key: groups[key]._replace(exemplars=groups[key].exemplars[:quota])
            for key, quota in self.quotas(groups).items()
        }

    def encode(self) -> list[dict[str, Any]]:
        """The groups, as tensors and plain values."""
        return [
            {
                "task": task,
                "label": label,
                **group._asdict(),
                "exemplars": [exemplar.encode() for exemplar in group.exemplars],
            }
            for (task, label), group in self.groups.items()
        ]

    def decode(self, encoded: Sequence[Mapping[str, Any]]) -> None:
        """Hold what :meth:`encode` returned."""
        self.keep(
            {
                (own["task"], own["label"]): Group(
                    [*map(Exemplar.decode, own["exemplars"])],
                    own["seen"],
                    own["arrivals"],
                )
                for own in encoded
            }
        )

    def as_builtins(self) -> dict[str, Any]:
        """For a pickle, which can hold any sample, and transforms too."""
        groups = {
            key: {**group._asdict(), "exemplars": [*map(vars, group.exemplars)]}
            for key, group in self.groups.items()
        }
        return {"per_class": self.per_class, "total": self.total, "groups": groups}

    @classmethod
    def from_builtins(cls, data: Mapping[str, Any]) -> ExemplarStore:
        """The reverse of :meth:`as_builtins`."""
        store = cls(data["per_class"], data["total"])
        store.groups = {
            key: Group(
                **{**own, "exemplars": [Exemplar(**e) for e in own["exemplars"]]}
            )
            for key, own in data["groups"].items()
        }
        return store
