"""Exemplars and Gaussians for any training loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from .._base import ranks
from .._base.checks import Setting, check_choice, check_function, check_repeats
from .._base.data_samples import LABEL_KEYS, input_key
from .._base.labels import NoClassesError, TaskClass, group_indices
from .._base.no_trace import own_randomness
from .._base.outputs import OutputForm
from .._base.types import DatasetOrLoader, Indexable, Sample
from .._stored.pickles import Attributes, VersionedPickle, public
from .._stored.states import State, format_header, upgraded
from ..replay import ranking
from ..replay.class_offsets import ClassBalance
from ..replay.exemplars import (
    Copies,
    Exemplar,
    arrival_checksum,
    independent_copy,
    on_devices_of,
)
from ..replay.gaussians import GaussianStore
from ..replay.store import ExemplarStore, Group, automatic_repeats
from .datasets import (
    OrderedSamples,
    as_loader,
    check_indexable,
    check_outputs,
    classes_of,
    refuse_shards,
)

Counts = Mapping[int, float]  # by class
_NO_CLASS = -1  # the label of a task's group of samples that have none


class Pool(ConcatDataset):
    """What ``join`` returns: a task's data, and then what the memory adds."""

    exemplars: Any = ()  # each stored sample once


def _task_loader(data: DatasetOrLoader) -> DataLoader:
    if isinstance(data.dataset if isinstance(data, DataLoader) else data, Pool):
        raise ValueError("add takes the task's own data, and not what join returned")
    return as_loader(data)


class _Memory(VersionedPickle, ABC):
    """What old tasks have left, to be pooled with each new one."""

    _counts: Counts | None = None  # of the pool that was last returned
    _balance: ClassBalance | None = None  # of those counts
    _form: OutputForm | None = None  # of the model's outputs

    @abstractmethod
    def _replayed(self, data: Indexable, counts: Counts) -> tuple[Dataset, Counts]:
        """Make the dataset to put after ``data``, and count its classes."""

    @abstractmethod
    def _classes(self) -> Iterable[TaskClass]:
        """List the classes that have been added."""

    def join(self, data: Any) -> Dataset:
        """Make a dataset of ``data``'s samples and the memory's, to be shuffled."""
        check_indexable(data)
        try:
            counts: Any = Counter(classes_of(data))
        except NoClassesError:
            counts = Counter()
        replayed, old_counts = self._replayed(data, counts)
        counts.update(old_counts)
        self._counts, self._balance, self._form = dict(counts), None, None
        pool = Pool([data, replayed])
        pool.exemplars = Subset(replayed, range(self._stored_samples()))
        return pool

    def _stored_samples(self) -> int:
        return 0

    def adjust(self, logits: Tensor) -> Tensor:
        """Give the outputs for the training loss, with log n_c added to logit c.

        n_c is the count of class c in what :meth:`join` last returned. A class that
        is still to come is −inf, except for samples on which it would be predicted.
        Probabilities and their logarithms are normalised again. Predict from the
        outputs as the model gives them.
        """
        counts = self._counts
        if counts is None:
            raise ValueError("adjust needs the counts of the pool: call join first")
        if not counts:  # samples without a class need no balance
            return logits
        least_width = min(2, max(counts) + 1)  # a head may have one class so far
        is_matrix = isinstance(logits, Tensor) and logits.ndim == 2
        if not is_matrix or logits.shape[1] < least_width:
            found = getattr(logits, "shape", type(logits).__name__)
            raise ValueError(
                f"adjust needs logits of shape (batch, classes), got {found}"
            )
        check_outputs(logits, max(counts))
        if self._balance is None or self._form is None:
            by_key = {(0, label): count for label, count in counts.items()}
            self._balance = ClassBalance(by_key, learnt=self._classes())
            self._form = OutputForm.of(logits)
        return self._form.shifted(logits, self._balance.offsets(logits, 0, None))


@public
class ExemplarMemory(_Memory):
    """Exemplars for any training loop. It picks what ``ExemplarReplayPlugin`` picks.

    A sample is ``(input, label, ...)``, or a mapping with ``labels`` or ``label``.
    Samples without a class, such as token sequences, are kept uniformly, and each call
    of :meth:`add` then counts as a class. Under DDP, all ranks call :meth:`add`.

    :param per_class: the most exemplars of one class, or 10 if no budget is given.
    :param selection: ``"mof"``, ``"uniform"``, ``"entropy"`` or ``"plane"``.
    :param max_size: the most exemplars in all, shared evenly among the classes.
    :param repeats: how many times each exemplar is in the pool. ``"auto"`` is the
        square root of the ratio of a class's new samples to its exemplars.
    :param transform: applied to an exemplar's input each time that it is read. To
        augment, give :meth:`add` the data without the augmentation, and pass that here.
    :param layer_name: the layer whose output is the feature, for ``"mof"`` and
        ``"plane"``. By default the feature is the input of the classifier.

    Example::

        model, memory = SimpleMLP(input_size=64), ExemplarMemory(10)
        optimizer = torch.optim.Adam(model.parameters())
        for task in benchmark.train_stream:
            pool = memory.join(task.dataset)
            for x, y, _ in torch.utils.data.DataLoader(pool, 32, shuffle=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(memory.adjust(model(x)), y).backward()
                optimizer.step()
            memory.add(model, task.dataset)
        assert len(memory) == 100
    """

    _pickle_kind = "exemplar memory"
    selection = Setting(check_choice, ranking.NAMES)
    repeats = Setting(check_repeats)
    transform = Setting(check_function)

    def __init__(
        self,
        per_class: int | None = None,
        selection: str = "mof",
        *,
        max_size: int | None = None,
        repeats: int | str = "auto",
        transform: Callable[[Any], Any] | None = None,
        layer_name: str | None = None,
    ) -> None:
        has_no_budget = per_class is None and max_size is None
        self._store = ExemplarStore(10 if has_no_budget else per_class, max_size)
        self.selection, self.repeats = selection, repeats
        self.transform, self.layer_name = transform, layer_name

    def __len__(self) -> int:
        return len(self._store.exemplars())

    def _classes(self) -> Iterable[TaskClass]:
        return self._store.groups

    def _stored_samples(self) -> int:
        return len(self)

    def _replayed(self, data: Indexable, counts: Counts) -> tuple[Dataset, Counts]:
        sizes = {key: len(group.exemplars) for key, group in self._store.groups.items()}
        stored = {key: size for key, size in sizes.items() if size}
        if stored and bool(counts) != (min(stored)[1] != _NO_CLASS):
            raise ValueError("of the memory and this data, only one has classes")
        repeats = self.repeats
        if isinstance(repeats, str):
            new = counts.values() or [len(data)]
            repeats = automatic_repeats(new, stored.values()) if stored else 1
        with own_randomness():
            like = data[0]
        exemplars = [on_devices_of(e.sample, like) for e in self._store.exemplars()]
        samples: Any = Copies(exemplars * repeats)
        if self.transform is not None:
            samples = _Transformed(samples, self.transform)
        return samples, {key[1]: repeats * n for key, n in stored.items() if counts}

    def add(self, model: nn.Module, data: Any) -> None:
        """Choose exemplars of a task that has ended, and keep copies of them.

        :param data: the task's own dataset, or a loader of it, without the memory.
        """
        loader, groups = _task_loader(data), dict(self._store.groups)
        dataset: Any = loader.dataset
        try:
            keys = [(0, label) for label in classes_of(dataset)]
        except NoClassesError:
            keys = [(len(groups), _NO_CLASS)] * len(dataset)
        refuse_shards([label for _, label in keys])
        arrivals = group_indices(keys)
        quotas = self._store.quotas([*groups, *arrivals])
        classes = [label for _, label in quotas]
        if len({label == _NO_CLASS for label in classes}) > 1:
            raise ValueError("of the memory and this data, only one has classes")
        for key, indices in arrivals.items():
            samples = OrderedSamples(model, loader, indices, classes)
            if key[1] != _NO_CLASS:
                with torch.no_grad(), samples.running():
                    check_outputs(samples.predict(samples.load([0, 0])).logits, key[1])
            rule = "uniform" if key[1] == _NO_CLASS else self.selection
            old = groups.get(key, Group())
            groups[key] = self._chosen(
                samples, dataset, indices, rule, old, quotas[key]
            )
        self._store.keep(ranks.gather(groups)[0])

    def _chosen(
        self,
        samples: OrderedSamples,
        dataset: Indexable,
        indices: list[int],
        rule: str,
        old: Group,
        quota: int,
    ) -> Group:
        def read(pick: int) -> Sample:
            with own_randomness():
                return dataset[indices[pick]]

        def copy(pick: int) -> Exemplar:
            sample = independent_copy(read(pick))
            return Exemplar(sample, {}, [], [-1, -1], arrival=arrival)

        count = len(indices)
        arrival = arrival_checksum(lambda pick: dataset[indices[pick]], count)
        # A dataset may be added twice.
        old = old.without(lambda exemplar: exemplar.came_with(arrival), count)
        rank = partial(ranking.best, rule, samples, quota, self.layer_name)
        merge = ranking.uniform_merge if rule == "uniform" else None
        return old.renewed(count, quota, copy, rank, merge)

    def state_dict(self) -> State:
        """Give the exemplars, as tensors and plain values."""
        return {**format_header("ExemplarMemory"), "groups": self._store.encode()}

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned, within this memory's budget."""
        self._store.decode(upgraded(state, "ExemplarMemory")["groups"])

    def _helpers_as_data(self) -> Attributes:
        return {"_store": self._store.as_builtins(), "_balance": None, "_form": None}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        return {"_store": ExemplarStore.from_builtins(pickled["_store"])}


class _Transformed(Dataset):
    def __init__(self, samples: Copies, transform: Callable[[Any], Any]) -> None:
        if len(samples) and not isinstance(samples[0], (tuple, list, Mapping)):
            raise ValueError("a transform needs samples of the form (input, label)")
        self._samples, self._transform = samples, transform

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        sample = self._samples[index]
        if isinstance(sample, Mapping):
            key = input_key(sample)
            return {**sample, key: self._transform(sample[key])}
        inputs, *rest = sample
        return self._transform(inputs), *rest


@public
class GaussianMemory(_Memory):
    """A few Gaussians for each class, used as :class:`ExemplarMemory` is.

    It keeps no sample, which is no formal privacy. A sample is ``(input, label)``, with
    an input of floats. :meth:`join` adds as many draws as the data has samples, and
    each read of one is a new draw. The arguments are ``GaussianReplayPlugin``'s.

    Example::

        model, memory = SimpleMLP(input_size=64), GaussianMemory()
        memory.add(model, train)
        assert len(memory.join(test)) == 2 * len(test)
    """

    _pickle_kind = "Gaussian memory"

    def __init__(self, parts: int = 8, rank: int = 16) -> None:
        self._store = GaussianStore(parts, rank)

    def _classes(self) -> Iterable[TaskClass]:
        return self._store.classes

    def _check(self, dataset: Any, counts: Counts) -> tuple[Any, Any]:
        """Refuse before a task what could not be fitted after it. Gives a sample."""
        with own_randomness():
            first = dataset[0]
        sample = _as_pair(first)
        is_pair = (
            bool(counts) and isinstance(sample, (tuple, list)) and len(sample) == 2
        )
        if not is_pair or not isinstance(sample[0], (Tensor, np.ndarray)):
            raise ValueError("Gaussians need samples of the form (tensor, class label)")
        inputs, label = map(torch.as_tensor, sample)
        if not inputs.is_floating_point() or label.numel() != 1:
            raise ValueError("Gaussians need inputs of floats, and one label for each")
        self._store.check_shape(inputs.shape)
        for number, count in counts.items():
            self._store.check_size((0, number), int(count))
        return first

    def _replayed(self, data: Indexable, counts: Counts) -> tuple[Dataset, Counts]:
        like, classes = self._check(data, counts), self._store.classes
        draws = _Draws(self._store.copy(), len(data) if classes else 0, like)
        return draws, {label: len(data) / len(classes) for _, label in classes}

    def add(self, model: nn.Module, data: Any) -> None:
        """Fit the classes of a task that has ended.

        :param model: not used, since the Gaussians are of the inputs.
        :param data: the task's own dataset, or a loader of it, without the memory.
        """
        dataset, classes = _task_loader(data).dataset, dict(self._store.classes)
        labels = classes_of(dataset)
        self._check(dataset, Counter(labels))
        refuse_shards(labels)
        for label, indices in group_indices(labels).items():
            read = partial(_inputs_at, dataset, indices)
            classes[0, label] = self._store.fitted((0, label), len(indices), read)
        self._store.keep(ranks.gather(classes)[0])

    def state_dict(self) -> State:
        """Give the Gaussians, as tensors and plain values."""
        return {**format_header("GaussianMemory"), **self._store.encode()}

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned."""
        self._store.decode(upgraded(state, "GaussianMemory"))

    def _helpers_as_data(self) -> Attributes:
        store = {"components": self._store.components, **self.state_dict()}
        return {"_store": store, "_balance": None, "_form": None}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        return {
            "_store": GaussianStore.from_pickled(pickled["_store"], "GaussianMemory")
        }


def _pair_keys(row: Mapping[str, Any]) -> list[str]:
    """Name the input and the label of a row."""
    return [input_key(row), *(key for key in LABEL_KEYS if key in row)]


def _as_pair(sample: Sample) -> Sample:
    """Turn a row that has only an input and a label into their pair."""
    if isinstance(sample, Mapping) and len(sample) == 2:
        return tuple(sample[key] for key in _pair_keys(sample))
    return sample


def _inputs_at(dataset: Any, indices: list[int], picks: list[int]) -> Tensor:
    pairs = (_as_pair(dataset[indices[pick]]) for pick in picks)
    return torch.stack([torch.as_tensor(inputs).cpu() for inputs, _ in pairs])


class _Draws(Dataset):
    """Draws of the same types as a real sample, so that they collate with it."""

    def __init__(self, store: GaussianStore, count: int, like: Sample) -> None:
        self._store, self._count, self._like = store, count, like

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < self._count:
            raise IndexError(index)
        draws, keys = self._store.draw(1, torch.device("cpu"))
        pair = tuple(map(_in_form_of, (draws[0], keys[0, 1]), _as_pair(self._like)))
        if isinstance(self._like, Mapping):
            return dict(zip(_pair_keys(self._like), pair))
        return pair


def _in_form_of(value: Tensor, like: Sample) -> Sample:
    if isinstance(like, Tensor):
        return value.to(like).reshape(like.shape).as_subclass(type(like))
    if isinstance(like, np.ndarray):
        return value.numpy().astype(like.dtype).reshape(like.shape)
    return type(like)(value.item())
