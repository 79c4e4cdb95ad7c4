"""Datasets decoded into tensors, once for all the strategies that use them.

Samples are kept by their source and transforms, and not by dataset. So a subset, a
concatenation or an online part of what has been decoded costs no second decoding.
"""

from __future__ import annotations

import pickle
import weakref
from typing import Any, Sequence

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.transforms import TupleTransform
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import TensorDataset, default_collate
from torchvision.transforms import Normalize

from ..core.no_trace import own_randomness, random_states
from ..core.samples import signature
from .datasets import Segment, attribute_values, attributes_of, segments

_CHUNK = 512  # samples that are decoded at a time
_READ_TWICE = 512  # of a source, to find transforms with a generator of their own
_PROBES = 3  # samples of each request that are compared with the dataset's own

# By id of the source, for as long as it lives: its tables, by transforms.
_SHARED: dict[int, dict[Any, Table]] = {}


class CannotDecodeError(Exception):
    """The samples cannot be kept as tensors, for the reason in the message."""


class Decoded:
    """A dataset's samples as tensors. ``rows`` has each sample's place in them."""

    def __init__(self, columns: list[Tensor], structure: Any, rows: np.ndarray) -> None:
        self.columns, self.structure, self.rows = columns, structure, rows

    def batch(self, indices: Sequence[int]) -> Any:
        """What ``default_collate`` makes of these samples."""
        rows = torch.from_numpy(self.rows[indices]).to(
            self.columns[0].device, non_blocking=True
        )
        parts = [column.index_select(0, rows) for column in self.columns]
        return tree_unflatten(parts, self.structure)


class Table:
    """The samples of one source, under one list of transforms, decoded so far."""

    def __init__(self, source_length: int, transforms: list[Any]) -> None:
        self.transforms = transforms
        self.rows = np.full(source_length, -1)  # of each sample, or −1
        self.columns: list[Tensor] = []  # with room to spare
        self.structure: Any = None
        self.size = self.read_twice = 0
        self.obstacle = ""

    @property
    def bytes(self) -> int:
        return self.size * _sample_bytes(self.columns)

    def missing(self, indices: np.ndarray) -> np.ndarray:
        return np.unique(indices[self.rows[indices] < 0])

    def decode(self, source: Any, indices: np.ndarray) -> None:
        """Make sure that the table has these samples."""
        missing = self.missing(indices)
        for start in range(0, len(missing), _CHUNK):
            chunk = missing[start : start + _CHUNK]
            columns, structure = self._read_checked(source, chunk.tolist())
            if not self.columns:
                self.columns, self.structure = [c[:0] for c in columns], structure
            _check_alike([(self.columns, self.structure), (columns, structure)])
            self._make_room(self.size + len(missing) - start)
            for kept, column in zip(self.columns, columns):
                kept[self.size : self.size + len(chunk)] = column
            self.rows[chunk] = np.arange(self.size, self.size + len(chunk))
            self.size += len(chunk)

    def _make_room(self, needed: int) -> None:
        room = len(self.columns[0])
        if needed > room:
            room = min(max(needed, 2 * room), len(self.rows))
            old, self.columns = self.columns, []
            for column in old:
                self.columns.append(column.new_empty(room, *column.shape[1:]))
                self.columns[-1][: self.size] = column[: self.size]

    def _read_checked(
        self, source: Any, indices: list[int]
    ) -> tuple[list[Tensor], Any]:
        """Drawing a random number proves nothing: a fixed rotation draws its angle."""
        before = _drawn()
        columns, structure = read(source, indices, self.transforms)
        again = _drawn() != before
        while again or self.read_twice < min(_READ_TWICE, 8 * len(self.rows)):
            if not all(map(_equal, columns, read(source, indices, self.transforms)[0])):
                self.obstacle = "the dataset has a random transform"
                raise CannotDecodeError(self.obstacle)
            self.read_twice += len(indices)
            again = again and self.read_twice < _READ_TWICE
        return columns, structure


def read(
    source: Any, indices: list[int], transforms: list[Any]
) -> tuple[list[Tensor], Any]:
    """The tensors of the batch of these samples, and its structure."""
    if type(source) is TensorDataset and not transforms:
        return tree_flatten([tensor[indices].cpu() for tensor in source.tensors])
    per_sample, batched = _split_off_normalising(transforms)
    samples = []
    for index in indices:
        sample = source[index]
        for transform in per_sample:
            sample = transform(*sample)
        samples.append(sample)
    try:
        batch = default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise CannotDecodeError(f"the samples cannot be stacked ({error})") from None
    for normalise in batched:
        batch[0] = normalise(batch[0])
    columns, structure = tree_flatten(batch)
    if not all(isinstance(c, Tensor) and not c.is_sparse for c in columns):
        raise CannotDecodeError("the samples hold something other than numbers")
    return [column.detach().cpu() for column in columns], structure


def _split_off_normalising(transforms: list[Any]) -> tuple[list[Any], list[Normalize]]:
    """A last Normalize is most of an image's cost, and gives the same on a batch."""
    per_sample = list(transforms)
    batched: list[Normalize] = []
    for place, transform in reversed(list(enumerate(transforms))):
        if type(transform) is not TupleTransform:
            break
        steps = transform.flat_transforms(0)
        if any(type(step) is not Normalize for step in steps):
            break
        batched[:0] = steps
        per_sample[place] = TupleTransform([None, *transform.transforms[1:]])
    return per_sample, batched


def _drawn() -> int:
    python, numpy, torchs = random_states()
    return hash((python, numpy[1].tobytes(), numpy[2], torchs.numpy().tobytes()))


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and (
        torch.equal(first, second)
        or torch.allclose(first, second, 0, 0, equal_nan=True)
    )


def _sample_bytes(columns: list[Tensor]) -> int:
    return sum(c.shape[1:].numel() * c.element_size() for c in columns)


def _check_alike(parts: list[tuple[list[Tensor], Any]]) -> None:
    forms = [
        ([c.shape[1:] for c in columns], structure) for columns, structure in parts
    ]
    if any(form != forms[0] for form in forms):
        raise CannotDecodeError("the samples differ in size")


class Decoder:
    """One plugin's way to the shared tables, within its limit on their size."""

    def __init__(self) -> None:
        self._used: weakref.WeakSet[Table] = weakref.WeakSet()
        self._own: dict[int, tuple[Any, dict[Any, Table]]] = {}  # for lists of samples

    def __reduce__(self) -> Any:
        return Decoder, ()

    def decode(
        self, datasets: Sequence[AvalancheDataset], device: torch.device, max_bytes: int
    ) -> Decoded:
        """The concatenation of ``datasets``, which is not empty, on ``device``.

        :raises CannotDecodeError: for random samples, or those that do not stack.
        :raises ValueError: before decoding, if that would go past ``max_bytes``.
        """
        with own_randomness():
            split = [(data, segments(data)) for data in datasets if len(data)]
            self._check_size([s for _, found in split for s in found], max_bytes)
            parts = [self._up_to_date(data, found) for data, found in split]
        whole = _joined(parts, np.arange(sum(map(len, datasets))))
        whole.columns = [column.to(device) for column in whole.columns]
        return whole

    def _tables_of(self, source: Any) -> dict[Any, Table]:
        if not type(source).__weakrefoffset__:
            return self._own.setdefault(id(source), (source, {}))[1]
        if id(source) not in _SHARED:
            weakref.finalize(source, _SHARED.pop, id(source))
        return _SHARED.setdefault(id(source), {})

    def _table(self, segment: Segment) -> Table:
        key: Any
        try:  # by value: benchmarks have equal transforms for training and evaluation
            key = pickle.dumps(segment.transforms)
        except (pickle.PicklingError, AttributeError, TypeError):
            key = tuple(map(id, segment.transforms))
        tables = self._tables_of(segment.source)
        if key not in tables or len(tables[key].rows) != len(segment.source):
            tables[key] = Table(len(segment.source), segment.transforms)
        if tables[key].obstacle:
            raise CannotDecodeError(tables[key].obstacle)
        tables[key].transforms = segment.transforms
        self._used.add(tables[key])
        return tables[key]

    def _check_size(self, found: list[Segment], max_bytes: int) -> None:
        needed = 0
        for segment in found:
            table = self._table(segment)
            if len(missing := table.missing(segment.indices)):
                one = read(segment.source, missing[:1].tolist(), segment.transforms)[0]
                needed += len(missing) * _sample_bytes(one)
        total = needed + sum(table.bytes for table in self._used)
        if needed and total > max_bytes:
            raise ValueError(
                f"the decoded data would take {total:,} bytes, and max_bytes is "
                f"{max_bytes:,}: raise it, or leave InMemoryPlugin out"
            )

    def _up_to_date(self, data: AvalancheDataset, found: list[Segment]) -> Decoded:
        """Decodes again if the source has been edited since it was decoded."""
        probes = {*np.linspace(0, len(data) - 1, _PROBES).astype(int).tolist()}
        for _ in range(2):
            decoded = self._gather(data, found)
            pairs = [(decoded.batch([i]), default_collate([data[i]])) for i in probes]
            if all(signature(ours) == signature(theirs) for ours, theirs in pairs):
                return decoded
            for segment in found:
                self._tables_of(segment.source).clear()
        raise CannotDecodeError(
            "the dataset has a random transform, or its own indexing"
        )

    def _gather(self, data: AvalancheDataset, found: list[Segment]) -> Decoded:
        parts = []
        for segment in found:
            table = self._table(segment)
            table.decode(segment.source, segment.indices)
            distinct, rows = np.unique(table.rows[segment.indices], return_inverse=True)
            columns = [
                c.index_select(0, torch.from_numpy(distinct)) for c in table.columns
            ]
            parts.append(Decoded(columns, table.structure, rows))
        decoded = _joined(parts, np.concatenate([segment.places for segment in found]))
        return _with_attributes(decoded, data)


def _joined(parts: list[Decoded], places: np.ndarray) -> Decoded:
    """One of all the parts, whose samples in turn go to ``places``."""
    _check_alike([(part.columns, part.structure) for part in parts])
    starts = np.cumsum([0, *(len(part.columns[0]) for part in parts)])
    rows = np.empty_like(places)
    rows[places] = np.concatenate([p.rows + start for p, start in zip(parts, starts)])
    by_column = zip(*(part.columns for part in parts))
    columns = [torch.cat(pieces) if pieces[1:] else pieces[0] for pieces in by_column]
    return Decoded(columns, parts[0].structure, rows)


def _with_attributes(decoded: Decoded, data: AvalancheDataset) -> Decoded:
    """Adds what ``AvalancheDataset`` appends to each sample, such as its task label."""
    batch = tree_unflatten(decoded.columns, decoded.structure)
    for name, attribute in attributes_of(data).items():
        if not attribute.use_in_getitem:
            continue
        values = default_collate(attribute_values(attribute))
        if not isinstance(values, Tensor):
            raise CannotDecodeError(f"the attribute {name!r} does not hold numbers")
        column = values.new_empty(len(decoded.columns[0]), *values.shape[1:])
        column[decoded.rows] = values
        if not _equal(column[decoded.rows], values):
            raise CannotDecodeError(f"one sample has several values of {name!r}")
        batch = {**batch, name: column} if isinstance(batch, dict) else [*batch, column]
    return Decoded(*tree_flatten(batch), decoded.rows)
