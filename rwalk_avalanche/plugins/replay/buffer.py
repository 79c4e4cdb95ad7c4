"""A storage policy with a budget for each class."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.storage_policy import (
    ExemplarsBuffer,
    ExemplarsSelectionStrategy,
)

from ..._avalanche.datasets import task_labels, untransformed
from ..._avalanche.experiences import (
    Experience,
    datasets_at,
    is_online,
    stream_position,
)
from ..._avalanche.strategies import Strategy, from_main_process
from ..._base.checks import check_choice, check_count
from ..._base.labels import group_indices
from ..._base.no_trace import own_randomness
from ..._stored.pickles import Attributes, VersionedPickle, public
from ..._stored.states import State, format_header, upgraded
from ...replay.exemplars import Exemplar, arrival_checksum, on_devices_of
from ...replay.store import ExemplarStore, Group
from ..labels import classes_needed_by
from .exemplar_datasets import (
    as_dataset,
    copy_of,
    find_original,
    is_copy_of,
    is_transformed_as,
)
from .selection import RULES, RandomRule, UniformSelectionStrategy


@public
class PerClassBuffer(VersionedPickle, ExemplarsBuffer):
    """Keeps the best exemplars of each (task label, class label).

    It holds copies of the exemplars, taken before any transform, and not the datasets
    that they came from. A class that returns shares its quota evenly among the
    experiences that had it. When a quota shrinks, the lowest-ranked exemplars go.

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

    _pickle_kind = "buffer"
    _is_just_loaded = False

    def __init__(
        self,
        per_class: int | None = None,
        *,
        max_size: int | None = None,
        selection: str | ExemplarsSelectionStrategy = "mof",
    ) -> None:
        self._store = ExemplarStore(per_class, max_size)
        if isinstance(selection, type) or not hasattr(selection, "make_sorted_indices"):
            selection = RULES[check_choice("selection", selection, RULES)]()
        self.selection_strategy: ExemplarsSelectionStrategy = selection
        self._collate_fn: Any = None
        self._dataset: AvalancheDataset | None = None

    @property
    def per_class(self) -> int | None:
        """Give the most exemplars of one class."""
        return self._store.per_class

    @per_class.setter
    def per_class(self, count: int | None) -> None:
        self._store.per_class = ExemplarStore(count, self._store.total).per_class

    @property
    def max_size(self) -> int:
        """Give the total budget, or else ``per_class`` times the classes seen."""
        if self._store.total is None:
            return (self.per_class or 0) * len(self._store.groups)
        return self._store.total

    @property
    def buffer(self) -> AvalancheDataset:
        """Give the exemplars, class by class and best first."""
        if self._dataset is None:
            self._dataset = self._as_dataset(self._store.exemplars())
        return self._dataset

    @buffer.setter
    def buffer(self, data: AvalancheDataset) -> None:
        """Keep the first samples of each class of ``data``, by its ``targets``."""
        keys = list(zip(task_labels(data), map(int, data.targets))) if len(data) else []
        classes, copy = group_indices(keys), partial(copy_of, data, source=[-1, -1])
        self._collate_fn = data.collate_fn
        self._keep(
            {
                key: Group().renewed(len(classes[key]), quota, copy, classes[key].copy)
                for key, quota in self._store.quotas(classes).items()
            }
        )

    def _as_dataset(self, exemplars: list[Exemplar]) -> AvalancheDataset:
        if any(exemplar.transforms is None for exemplar in exemplars):
            raise ValueError(
                "the loaded exemplars need their transforms, which a state_dict cannot "
                "hold: call load_state_dict(state, benchmark.train_stream)"
            )
        return as_dataset(exemplars, self._collate_fn)

    def update(self, strategy: Strategy, **kwargs: object) -> None:
        """Call :meth:`post_adapt` on the current experience, for ``ReplayPlugin``."""
        self.post_adapt(strategy, strategy.experience)

    def post_adapt(self, agent_state: Strategy, exp: Experience) -> None:
        """Choose exemplars from ``exp`` with the model of the agent or strategy."""
        self._restore_transforms([exp], trusted=False)
        data, groups = exp.dataset.train(), dict(self._store.groups)
        self._collate_fn = data.collate_fn
        arrivals = group_indices(classes_needed_by(self, agent_state, data))
        quotas = self._store.quotas([*groups, *arrivals])
        for key, indices in arrivals.items():
            old = groups.get(key, Group())
            groups[key] = self._choose(agent_state, exp, indices, old, quotas[key])
        self._keep(groups)

    def _choose(
        self,
        strategy: Strategy,
        exp: Experience,
        indices: list[int],
        old: Group,
        quota: int,
    ) -> Group:
        """Choose a class's exemplars, with its samples at these ``indices``."""
        data, position = exp.dataset.train(), stream_position(exp)
        rule, count = self.selection_strategy, len(indices)

        in_eval = data.eval()
        arrival = arrival_checksum(lambda pick: in_eval[indices[pick]], count)

        def copy(pick: int) -> Exemplar:
            source = [position, -1 if is_online(exp) else indices[pick]]
            return replace(copy_of(data, indices[pick], source), arrival=arrival)

        def is_candidate(exemplar: Exemplar) -> bool:
            """Tell whether it comes again, as when an experience trains twice."""
            place, index = exemplar.source
            is_here = place == position and 0 <= index < len(data)
            return (
                is_here
                and (exemplar.arrival is None or exemplar.came_with(arrival))
                and is_copy_of(exemplar, data, index)
                and is_transformed_as(exemplar, data, index)
            )

        def rank() -> list[int]:
            order = rule.make_sorted_indices(
                strategy=strategy, data=data.subset(indices)
            )
            return from_main_process(order[:quota])

        merge = rule.merge if type(rule) is UniformSelectionStrategy else None
        return old.without(is_candidate, count).renewed(count, quota, copy, rank, merge)

    def _draws(self) -> int:
        rule = self.selection_strategy
        return rule._draws if isinstance(rule, RandomRule) else 0

    def _contents(self) -> Any:
        """Give all that remembering a task replaces."""
        return self._store.groups, self._draws()

    def _set_contents(self, contents: Any) -> None:
        self._keep(contents[0])
        if isinstance(self.selection_strategy, RandomRule):
            self.selection_strategy._draws = contents[1]

    def _keep(self, groups: Any) -> None:
        self._store.keep(groups)
        self._dataset = None

    def resize(self, strategy: Strategy, new_size: int) -> None:
        """Set the total budget."""
        self._store.total = check_count("new_size", new_size)
        self._keep(self._store.groups)

    def _restore_transforms(self, known: Sequence[Experience], trusted: bool) -> None:
        """Give loaded exemplars the transforms of the samples that they came from.

        :param known: experiences of the streams to look in.
        :param trusted: whether the user named them, so that their transforms hold even
            if they are not the ones that the exemplars had.
        """
        datasets: dict[int, list[AvalancheDataset]] = {}
        self._move_to_devices_of(known[-1].dataset)
        for exemplar in self._store.exemplars():
            if exemplar.transforms is not None:
                continue
            position = exemplar.source[0]
            if position not in datasets:
                datasets[position] = datasets_at(position, known)
            found = find_original(exemplar, datasets[position], trusted)
            if found is None:
                raise ValueError(
                    f"the loaded exemplars are from another stream: their transforms "
                    f"cannot be had from experience {position} of this one. Call "
                    f"load_state_dict(state, experiences) with the experiences that "
                    f"they came from."
                )
            exemplar.transforms = untransformed(*found)[1]
            self._collate_fn = found[0].collate_fn

    def _move_to_devices_of(self, data: AvalancheDataset) -> None:
        """Move loaded exemplars from the CPU to where the data has its samples."""
        if self._is_just_loaded and len(data):
            with own_randomness():
                like = untransformed(data, 0)[0]
            for exemplar in self._store.exemplars():
                exemplar.sample = on_devices_of(exemplar.sample, like)
            self._is_just_loaded, self._dataset = False, None

    def state_dict(self) -> State:
        """Give the exemplars, as tensors and plain values."""
        contents = {"groups": self._store.encode(), "draws": self._draws()}
        return {**format_header("PerClassBuffer"), **contents}

    def load_state_dict(
        self, state: State, stream: Iterable[Experience] | None = None
    ) -> None:
        """Restore what :meth:`state_dict` returned, within this buffer's budget.

        :param stream: the training stream, or a list of the experiences so far, from
            which exemplars get their transforms back. Without it, they get them at the
            next :meth:`post_adapt`.
        """
        state = upgraded(state, "PerClassBuffer")
        self._store.decode(state["groups"])
        self._is_just_loaded = True
        self._set_contents((self._store.groups, state["draws"]))
        if stream is not None:
            known = list(stream)
            self._restore_transforms(known, trusted=True)
            self._collate_fn = self._collate_fn or known[-1].dataset.collate_fn

    def _helpers_as_data(self) -> Attributes:
        return {"_store": self._store.as_builtins(), "_dataset": None}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        return {"_store": ExemplarStore.from_builtins(pickled["_store"])}
