"""Exemplars by class, within a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from .._base.checks import check_count
from .._base.labels import TaskClass
from .._stored.states import State
from .exemplars import Exemplar

_GOLDEN_RATIO = (5**0.5 - 1) / 2
# repeats="auto" is (new samples a class / exemplars a class) to this power.
AUTO_REPEATS_POWER = 0.5
CopySample = Callable[[int], Exemplar]  # from an index among a class's new samples


def automatic_repeats(new: Iterable[float], stored: Iterable[float]) -> int:
    """Choose how often each exemplar is in the pool, from the classes' sizes."""
    return max(1, round((fmean(new) / fmean(stored)) ** AUTO_REPEATS_POWER))


class Group(NamedTuple):
    """One class. It is replaced, and never changed."""

    exemplars: Sequence[Exemplar] = ()  # best first
    seen: int = 0  # the samples that they were chosen from
    arrivals: int = 0  # the experiences that those came in

    def without(self, comes_again: Callable[[Exemplar], bool], seen: int) -> Group:
        """Drop the exemplars of an experience that brings ``seen`` samples again."""
        others = [kept for kept in self.exemplars if not comes_again(kept)]
        if len(others) == len(self.exemplars):
            return self
        return Group(others, max(len(others), self.seen - seen), self.arrivals - 1)

    def renewed(
        self,
        seen: int,
        quota: int,
        copy: CopySample,
        rank: Callable[[], Sequence[int]],
        merge: Callable[[int, int, int, int], Sequence[int]] | None = None,
    ) -> Group:
        """Take in the best of ``seen`` new samples, within ``quota``.

        :param rank: gives the indices of the new samples, best first.
        :param merge: for the uniform rule, as ``ranking.uniform_merge``. It keeps the
            choice uniform over all samples that have come.
        """
        if merge and self.exemplars and quota:
            order = merge(len(self.exemplars), self.seen, seen, quota)
            picks = (copy(i) if i < seen else self.exemplars[i - seen] for i in order)
            exemplars = [replace(e, rank=place + 0.5) for place, e in enumerate(picks)]
        else:
            exemplars = self._shared_with(rank() if quota else [], copy, quota)
        return Group(exemplars, self.seen + seen, self.arrivals + 1)

    def _shared_with(
        self, best: Sequence[int], copy: CopySample, quota: int
    ) -> list[Exemplar]:
        """Share the quota among the experiences that have brought this class.

        The best of each experience come before the second best of any. Multiples of
        the golden ratio break the ties, which spreads the exemplars over a long stream.
        """
        offset = (0.5 + self.arrivals * _GOLDEN_RATIO) % 1
        ranked: list[tuple[float, Exemplar | int]] = [
            (e.rank, e) for e in self.exemplars
        ]
        ranked += [(place + offset, index) for place, index in enumerate(best)]
        return [
            pick if isinstance(pick, Exemplar) else replace(copy(pick), rank=rank)
            for rank, pick in sorted(ranked, key=lambda pair: pair[0])[:quota]
        ]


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
        """List all the exemplars, class by class and best first."""
        return [
            exemplar for group in self.groups.values() for exemplar in group.exemplars
        ]

    def quotas(self, classes: Iterable[TaskClass]) -> dict[TaskClass, int]:
        """Give each class's budget. A remainder of the total goes to the earliest."""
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

    def encode(self) -> list[State]:
        """Write the groups as tensors and plain values."""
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
                (group["task"], group["label"]): Group(
                    [*map(Exemplar.decode, group["exemplars"])],
                    group["seen"],
                    group["arrivals"],
                )
                for group in encoded
            }
        )

    def as_builtins(self) -> State:
        """Write the store for a pickle, which can hold any sample and transform."""
        groups = {
            key: {**group._asdict(), "exemplars": [*map(vars, group.exemplars)]}
            for key, group in self.groups.items()
        }
        return {"per_class": self.per_class, "total": self.total, "groups": groups}

    @classmethod
    def from_builtins(cls, data: State) -> ExemplarStore:
        """Undo :meth:`as_builtins`."""
        store = cls(data["per_class"], data["total"])
        store.groups = {
            key: Group(
                **{**group, "exemplars": [Exemplar(**e) for e in group["exemplars"]]}
            )
            for key, group in data["groups"].items()
        }
        return store
