"""A storage policy with a budget for each class."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.storage_policy import ExemplarsBuffer

from .._avalanche.datasets import untransformed
from .._avalanche.experiences import Experience, datasets_at, is_online, stream_position
from .._avalanche.extra_passes import group_indices, task_labels
from .._avalanche.labels import TaskClass, classes_needed_by
from .._avalanche.strategies import Strategy, from_main_process
from ..core.checks import check_choice, check_count, check_stamp, stamp
from .exemplar import Exemplar, as_dataset
from .selection import RULES, UniformSelectionStrategy


class PerClassBuffer(ExemplarsBuffer):
    """Keeps the best exemplars of each (task label, class label).

    It holds copies of the exemplars, taken before any transform, and not the datasets
    that they came from. A class that returns is chosen again from its exemplars and its
    new samples together. When a quota shrinks, the lowest-ranked exemplars go.

    :param per_class: the most exemplars of one class.
    :param max_size: the most exemplars in all, shared evenly among the classes seen.
        Give either budget, or both.
    :param selection: ``"mof"``, ``"uniform"``, ``"entropy"``, ``"plane"``, or an
        ``ExemplarsSelectionStrategy``.

    Example::

        from avalanche.training.plugins import ReplayPlugin

        buffer = PerClassBuffer(max_size=40, selection="mof")
        strategy = make_strategy(plugins=[ReplayPlugin(40, storage_policy=buffer)])
        strategy.train(benchmark.train_stream)
        assert len(buffer.buffer) == 40
    """

    def __init__(
        self,
        per_class: int | None = None,
        *,
        max_size: int | None = None,
        selection: Any = "mof",
    ) -> None:
        if per_class is None and max_size is None:
            raise ValueError("give per_class or max_size: both are None")
        self.per_class = per_class
        if per_class is not None:
            self.per_class = check_count("per_class", per_class)
        self._total = None if max_size is None else check_count("max_size", max_size)
        if isinstance(selection, type) or not hasattr(selection, "make_sorted_indices"):
            selection = RULES[check_choice("selection", selection, RULES)]()
        self.selection_strategy = selection
        self._groups: dict[TaskClass, list[Exemplar]] = {}
        self._seen: dict[TaskClass, int] = {}  # the samples that each was chosen from
        self._collate_fn: Any = None
        self._dataset: AvalancheDataset | None = None

    @property
    def max_size(self) -> int:
        """The total budget. Without one, ``per_class`` times the classes seen."""
        if self._total is None:
            return (self.per_class or 0) * len(self._groups)
        return self._total

    @property
    def buffer(self) -> AvalancheDataset:
        """The exemplars, class by class and best first."""
        if self._dataset is None:
            self._dataset = self._as_dataset(self._exemplars())
        return self._dataset

    @buffer.setter
    def buffer(self, data: AvalancheDataset) -> None:
        """Keep the first samples of each class of ``data``, by its ``targets``."""
        keys = list(zip(task_labels(data), map(int, data.targets))) if len(data) else []
        groups = group_indices(keys)
        quotas, self._seen = self._quotas(list(groups)), {}
        self._collate_fn = data.collate_fn
        self._keep(
            {
                key: [
                    Exemplar.copy_of(data, i, [-1, -1]) for i in indices[: quotas[key]]
                ]
                for key, indices in groups.items()
            }
        )

    def _exemplars(self) -> list[Exemplar]:
        return [exemplar for group in self._groups.values() for exemplar in group]

    def _as_dataset(self, exemplars: list[Exemplar]) -> AvalancheDataset:
        if any(exemplar.transforms is None for exemplar in exemplars):
            raise ValueError(
                "the loaded exemplars need their transforms, which a state_dict cannot "
                "hold: call load_state_dict(state, benchmark.train_stream)"
            )
        return as_dataset(exemplars, self._collate_fn)

    def _quotas(self, keys: list[TaskClass]) -> dict[TaskClass, int]:
        """Each group's budget. A remainder of the total goes to the earliest."""
        quotas = {}
        for place, key in enumerate(keys):
            limits = [] if self.per_class is None else [self.per_class]
            if self._total is not None:
                share, remainder = divmod(self._total, len(keys))
                limits.append(share + (place < remainder))
            quotas[key] = min(limits)
        return quotas

    def update(self, strategy: Strategy, **kwargs: Any) -> None:
        """What ``ReplayPlugin`` calls: :meth:`post_adapt` on the current experience."""
        self.post_adapt(strategy, strategy.experience)

    def post_adapt(self, agent_state: Strategy, exp: Experience) -> None:
        """Choose exemplars from ``exp`` with the model of the agent or strategy."""
        self._restore_transforms([exp], trusted=False)
        data, position = exp.dataset.train(), stream_position(exp)
        self._collate_fn = data.collate_fn
        arrivals = group_indices(classes_needed_by(self, agent_state, data))
        groups = {**self._groups, **{k: self._groups.get(k, []) for k in arrivals}}
        quotas, seen = self._quotas(list(groups)), dict(self._seen)
        for key, indices in arrivals.items():
            old, groups[key] = groups[key], []
            for pick in self._choose(
                agent_state, key, data.subset(indices), quotas[key]
            ):
                if pick >= len(indices):
                    groups[key].append(old[pick - len(indices)])
                    continue
                source = [position, -1 if is_online(exp) else indices[pick]]
                groups[key].append(Exemplar.copy_of(data, indices[pick], source))
            seen[key] = seen.get(key, len(old)) + len(indices)
        self._seen = seen
        self._keep(groups)

    def _choose(
        self, strategy: Strategy, key: TaskClass, new: AvalancheDataset, quota: int
    ) -> list[int]:
        """The best of a class: indices of ``new``, or past it, of the exemplars."""
        old, rule = self._groups.get(key, []), self.selection_strategy
        if not quota:
            return []
        if old and type(rule) is UniformSelectionStrategy:
            order = rule._merge(
                len(old), self._seen.get(key, len(old)), len(new), quota
            )
        else:
            candidates = new.concat(self._as_dataset(old)) if old else new
            order = rule.make_sorted_indices(strategy=strategy, data=candidates)
        return from_main_process(order[:quota])

    def _contents(self) -> Any:
        """All that :meth:`post_adapt` replaces."""
        return self._groups, self._seen, getattr(self.selection_strategy, "_draws", 0)

    def _set_contents(self, contents: Any) -> None:
        groups, self._seen, draws = contents
        self._keep(groups)
        if hasattr(self.selection_strategy, "_draws"):
            self.selection_strategy._draws = draws

    def _keep(self, groups: dict[TaskClass, list[Exemplar]]) -> None:
        quotas = self._quotas(list(groups))
        self._groups = {key: group[: quotas[key]] for key, group in groups.items()}
        self._dataset = None

    def resize(self, strategy: Strategy, new_size: int) -> None:
        """Set the total budget."""
        self._total = check_count("new_size", new_size)
        self._keep(self._groups)

    def _restore_transforms(self, known: Sequence[Experience], trusted: bool) -> None:
        """Give loaded exemplars the transforms of the samples that they came from.

        :param known: experiences of the streams to look in.
        :param trusted: whether the user named them, so that their transforms hold even
            if they are not the ones that the exemplars had.
        """
        datasets: dict[int, list[AvalancheDataset]] = {}
        for exemplar in self._exemplars():
            if exemplar.transforms is not None:
                continue
            position, index = exemplar.source
            if position not in datasets:
                datasets[position] = datasets_at(position, known)
            found = _find_original(exemplar, datasets[position], index, trusted)
            if found is None:
                raise ValueError(
                    f"the loaded exemplars are from another stream: their transforms "
                    f"cannot be had from experience {position} of this one. Call "
                    f"load_state_dict(state, experiences) with the experiences that "
                    f"they came from."
                )
            exemplar.transforms = untransformed(*found)[1]
            self._collate_fn = found[0].collate_fn

    def state_dict(self) -> dict[str, Any]:
        """The exemplars, as tensors and plain values."""
        return {
            **stamp("PerClassBuffer"),
            "groups": [
                {
                    "task": task,
                    "label": label,
                    "seen": self._seen.get((task, label), len(group)),
                    "exemplars": [exemplar.encode() for exemplar in group],
                }
                for (task, label), group in self._groups.items()
            ],
            "draws": getattr(self.selection_strategy, "_draws", 0),
        }

    def load_state_dict(
        self, state: Mapping[str, Any], stream: Iterable[Experience] | None = None
    ) -> None:
        """Restore what :meth:`state_dict` returned, within this buffer's budget.

        :param stream: the training stream, or a list of the experiences so far, from
            which exemplars get their transforms back. Without it, they get them at the
            next :meth:`post_adapt`.
        """
        check_stamp(state, "PerClassBuffer")
        stored = {(group["task"], group["label"]): group for group in state["groups"]}
        groups = {
            key: [Exemplar.decode(exemplar) for exemplar in group["exemplars"]]
            for key, group in stored.items()
        }
        seen = {key: group["seen"] for key, group in stored.items() if "seen" in group}
        self._set_contents((groups, seen, state["draws"]))
        if stream is not None:
            known = list(stream)
            self._restore_transforms(known, trusted=True)
            self._collate_fn = self._collate_fn or known[-1].dataset.collate_fn

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self.__dict__.update({"_seen": {}, **pickled})  # release 0.1.0 did not count


def _find_original(
    exemplar: Exemplar, datasets: list[AvalancheDataset], index: int, trusted: bool
) -> tuple[AvalancheDataset, int] | None:
    """The dataset and index of the exemplar's sample. An ``index`` of −1 is unknown."""
    differently_transformed = None
    for data in datasets:
        for place in (
            range(len(data)) if index < 0 else range(len(data))[index : index + 1]
        ):
            if exemplar.is_copy_of(data, place):
                if exemplar.is_transformed_as(data, place):
                    return data, place
                differently_transformed = differently_transformed or (data, place)
    return differently_transformed if trusted else None
