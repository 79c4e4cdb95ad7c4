"""Copying exemplars out of Avalanche's datasets, and making a dataset of them."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from itertools import groupby

from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareClassificationDataset,
)

from ..._avalanche.datasets import JoinableValues, attributes_of, untransformed
from ..._base.checksums import same_checksum, sample_checksum
from ..._base.no_trace import own_randomness
from ..._base.types import Collate
from ...replay.exemplars import Copies, Exemplar, independent_copy


def copy_of(data: AvalancheDataset, index: int, source: list[int]) -> Exemplar:
    """Copy ``data[index]``, and keep nothing else of ``data`` alive."""
    sample, transforms = untransformed(data, index)
    attributes = {
        name: (independent_copy(attribute[index]), attribute.use_in_getitem)
        for name, attribute in attributes_of(data).items()
    }
    checksum = _transformed_checksum(data, index) if transforms else None
    return Exemplar(independent_copy(sample), attributes, transforms, source, checksum)


def is_copy_of(exemplar: Exemplar, data: AvalancheDataset, index: int) -> bool:
    """Tell whether that sample may be this exemplar, transforms aside."""
    ours, theirs = exemplar.attributes, attributes_of(data)
    for name in {"targets", "targets_task_labels"} & {*ours} & {*theirs}:
        if sample_checksum(theirs[name][index]) != sample_checksum(ours[name][0]):
            return False
    first, second = (sample_checksum(untransformed(data, index)[0]) for _ in range(2))
    is_random = not same_checksum(first, second)
    return is_random or same_checksum(first, sample_checksum(exemplar.sample))


def is_transformed_as(exemplar: Exemplar, data: AvalancheDataset, index: int) -> bool:
    """Tell whether that sample leaves its transforms as this one did, if known."""
    known = exemplar.checksum
    return known is None or same_checksum(known, _transformed_checksum(data, index))


def _transformed_checksum(data: AvalancheDataset, index: int) -> float:
    with own_randomness(seed=0):
        return sample_checksum(data.eval()[index])


def find_original(
    exemplar: Exemplar, datasets: list[AvalancheDataset], trusted: bool
) -> tuple[AvalancheDataset, int] | None:
    """Find the dataset and the index of the exemplar's sample.

    :param trusted: whether to accept a sample that has other transforms.
    """
    index, differently_transformed = exemplar.source[1], None
    for data in datasets:
        places = range(len(data))
        for place in places if index < 0 else places[index : index + 1]:
            if is_copy_of(exemplar, data, place):
                if is_transformed_as(exemplar, data, place):
                    return data, place
                differently_transformed = differently_transformed or (data, place)
    return differently_transformed if trusted else None


def as_dataset(
    exemplars: Sequence[Exemplar], collate_fn: Collate | None
) -> AvalancheDataset:
    """Make a dataset of the exemplars, with working ``train()`` and ``eval()``."""
    parts = []
    for _, neighbours in groupby(exemplars, key=_transform_ids):
        alike = list(neighbours)
        part = AvalancheDataset([Copies([exemplar.sample for exemplar in alike])])
        for keyword, groups in alike[0].transforms or ():
            part = AvalancheDataset([part], **{keyword: copy(groups)})
        parts.append(part)
    attributes = [
        DataAttribute(
            JoinableValues([[e.attributes[name][0] for e in exemplars]]),
            name,
            in_batches,
        )
        for name, (_, in_batches) in (exemplars[0].attributes if parts else {}).items()
        if all(name in e.attributes for e in exemplars)
    ]
    return TaskAwareClassificationDataset(
        parts, data_attributes=attributes, collate_fn=collate_fn
    )


def _transform_ids(exemplar: Exemplar) -> list[object]:
    return [
        (keyword, id(groups["train"]), id(groups["eval"]))
        for keyword, groups in exemplar.transforms or ()
    ]
