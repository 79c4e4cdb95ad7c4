"""A storage policy with a budget for each class."""

from __future__ import annotations

from typing import Any, Mapping

from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.storage_policy import ExemplarsBuffer

from .checks import check_choice, check_count, check_stamp, stamp
from .exemplars import Exemplar, as_dataset, untransformed
from .experiences import Pair, group_indices, is_online, pairs, stream_length
from .selection import RULES, agreed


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
        self._groups: dict[Pair, list[Exemplar]] = {}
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

    def _exemplars(self) -> list[Exemplar]:
        return [exemplar for group in self._groups.values() for exemplar in group]

    def _as_dataset(self, exemplars: list[Exemplar]) -> AvalancheDataset:
        if any(exemplar.transforms is None for exemplar in exemplars):
            raise ValueError(
                "the loaded exemplars need their transforms, which a state_dict cannot "
                "hold: call load_state_dict(state, benchmark.train_stream)"
            )
        return as_dataset(exemplars, self._collate_fn)

    def _quotas(self, keys: list[Pair]) -> dict[Pair, int]:
        """Each group's budget. A remainder of the total goes to the earliest."""
        quotas = {}
        for place, key in enumerate(keys):
            limits = [] if self.per_class is None else [self.per_class]
            if self._total is not None:
                share, remainder = divmod(self._total, len(keys))
                limits.append(share + (place < remainder))
            quotas[key] = min(limits)
        return quotas

    def update(self, strategy: Any, **kwargs: Any) -> None:
        """What ``ReplayPlugin`` calls: :meth:`post_adapt` on the current experience."""
        self.post_adapt(strategy, strategy.experience)

    def post_adapt(self, agent_state: Any, exp: Any) -> None:
        """Choose exemplars from ``exp`` with the model of the agent or strategy."""
        self._restore_transforms(exp)
        data, origin = exp.dataset.train(), _origin(exp)
        position = -1 if origin is None else origin.current_experience
        self._collate_fn = data.collate_fn
        arrivals = group_indices(pairs(data))
        groups = {**self._groups, **{k: self._groups.get(k, []) for k in arrivals}}
        quotas = self._quotas(list(groups))
        for key, indices in arrivals.items():
            if not quotas[key]:
                continue
            old, candidates = groups[key], data.subset(indices)
            if old:
                candidates = candidates.concat(self._as_dataset(old))
            order = self.selection_strategy.make_sorted_indices(
                strategy=agent_state, data=candidates
            )
            groups[key] = []
            for pick in agreed(order[: quotas[key]]):
                if pick >= len(indices):
                    groups[key].append(old[pick - len(indices)])
                    continue
                source = [position, -1 if is_online(exp) else indices[pick]]
                groups[key].append(Exemplar.copy_of(data, indices[pick], source))
        self._keep(groups)

    def _keep(self, groups: dict[Pair, list[Exemplar]]) -> None:
        quotas = self._quotas(list(groups))
        self._groups = {key: group[: quotas[key]] for key, group in groups.items()}
        self._dataset = None

    def resize(self, strategy: Any, new_size: int) -> None:
        """Set the total budget."""
        self._total = check_count("new_size", new_size)
        self._keep(self._groups)

    def _restore_transforms(self, neighbour: Any) -> None:
        """Take loaded exemplars' transforms from the stream ``neighbour`` is in."""
        sources: dict[int, Any] = {}
        for key, group in self._groups.items():
            for exemplar in group:
                if exemplar.transforms is not None:
                    continue
                position, index = exemplar.source
                if position not in sources:
                    data = _sibling(neighbour, position).dataset
                    sources[position] = data, pairs(data)
                data, keys = sources[position]
                if key not in (keys if index < 0 else keys[index : index + 1]):
                    raise ValueError(
                        f"the loaded exemplars are from another stream: experience "
                        f"{position} lacks their sample of (task, label) {key}"
                    )
                index = keys.index(key) if index < 0 else index
                exemplar.transforms = untransformed(data._flat_data, index)[1]
                self._collate_fn = data.collate_fn

    def state_dict(self) -> dict[str, Any]:
        """The exemplars, as tensors and plain values."""
        return {
            **stamp("PerClassBuffer"),
            "groups": [
                {"task": task, "label": label, "exemplars": [e.encode() for e in group]}
                for (task, label), group in self._groups.items()
            ],
            "draws": getattr(self.selection_strategy, "_draws", 0),
        }

    def load_state_dict(self, state: Mapping[str, Any], stream: Any = None) -> None:
        """Restore what :meth:`state_dict` returned, within this buffer's budget.

        :param stream: the training stream, from which exemplars get their transforms
            back. Without it, they get them at the next :meth:`post_adapt`.
        """
        check_stamp(state, "PerClassBuffer")
        self._keep(
            {
                (g["task"], g["label"]): [Exemplar.decode(e) for e in g["exemplars"]]
                for g in state["groups"]
            }
        )
        if hasattr(self.selection_strategy, "_draws"):
            self.selection_strategy._draws = state["draws"]
        if stream is not None:
            self._restore_transforms(next(iter(stream)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None}


def _origin(experience: Any) -> Any:
    """The experience that holds this one's samples in a stream that can be indexed."""
    experience = experience.logging()
    if is_online(experience):
        experience = experience.origin_experience
    in_stream = experience is not None and experience._origin_stream is not None
    return experience.logging() if in_stream else None


def _sibling(experience: Any, position: int) -> Any:
    """The experience at ``position`` of the whole stream of ``experience``."""
    stream: Any = getattr(_origin(experience), "origin_stream", None)
    if not 0 <= position < stream_length(stream):
        raise ValueError(
            f"cannot restore the transforms of the loaded exemplars: the stream has no "
            f"experience {position}"
        )
    return stream._make_experience(position)
