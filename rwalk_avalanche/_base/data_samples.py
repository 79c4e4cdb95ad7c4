"""Random samples of a plain torch dataset or loader."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import islice
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from .checks import check_count
from .no_trace import own_randomness
from .parameters import unwrap
from .samples import Prediction, Samples, in_chunks, logits_of
from .types import Batch, Output, Sample, Targets

LossFunction = Callable[[Any, Any], Tensor]
_CHUNK = 32  # samples at one time, where no loader says what fits
_LABELS = {"label": "labels", "label_ids": "labels"}  # as transformers renames them
LABEL_KEYS = ("labels", *_LABELS)


class DataSamples(Samples):
    """A batch is ``(input, target, ...)``, or a mapping of keyword arguments.

    The model is given a mapping's ``labels`` if its ``forward`` takes them.

    :param loss_function: of the output and the target. Without it, the loss is the one
        that the model returns, or else cross-entropy.
    :param count: the most samples to take.
    """

    _seed: int | None = None  # of the dataset's random transforms

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        loss_function: LossFunction | None,
        count: int,
        seed: int,
    ) -> None:
        self._seed, count = seed, check_count("samples", count, low=1)
        with own_randomness(seed):
            shuffled = _shuffled(data, count)
        if not len(shuffled):
            raise ValueError("the data for the per-sample Fisher has no samples")
        self._set_up(model, data, loss_function, shuffled, count)

    def _set_up(
        self,
        model: nn.Module,
        data: Any,
        loss_function: LossFunction | None,
        samples: Any,
        count: int,
    ) -> None:
        self.model, self._loss_function, self._samples = model, loss_function, samples
        self._collate = getattr(data, "collate_fn", None) or default_collate
        self.is_stacked = self._collate is default_collate
        size, indices = getattr(data, "batch_size", None) or _CHUNK, range(len(samples))
        self.chunks = in_chunks(indices[:count], size)
        self.spare_chunks = in_chunks(indices[count:], size)
        arguments = inspect.signature(unwrap(model).forward).parameters.values()
        self._named = {argument.name for argument in arguments}
        self._takes_any = any(a.kind is a.VAR_KEYWORD for a in arguments)
        self._takes_labels = self._takes_any or "labels" in self._named

    @contextmanager
    def running(self) -> Iterator[nn.Module]:
        with super().running() as model, own_randomness(self._seed):
            yield model

    def read(self, index: int) -> Sample:
        sample = self._samples[index]
        if not isinstance(sample, Mapping) or not self.is_stacked:
            return sample
        if not self._takes_any and self._named.isdisjoint(sample.keys() - LABEL_KEYS):
            inputs, target = _as_tensor(sample[input_key(sample)]), target_of(sample)
            return (inputs,) if target is None else (inputs, _as_tensor(target))
        # What a Trainer takes: token lists, other names for labels, and raw text.
        return {
            key if key in self._named else _LABELS.get(key, key): _as_tensor(value)
            for key, value in sample.items()
            if key in self._named or not isinstance(value, str)
        }

    def collate(self, samples: list[Sample]) -> Batch:
        batch, device = self._collate(samples), next(self.model.parameters()).device
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)

    def call_model(self, batch: Batch) -> Output:
        """Run the model on a batch that is not a mapping."""
        return unwrap(self.model)(batch[0])

    def targets(self, batch: Batch) -> Targets:
        if isinstance(batch, dict):
            return batch.get("labels")
        if isinstance(batch, (list, tuple)):
            return batch[1] if len(batch) > 1 else None
        raise ValueError(
            f"a batch must be (input, target) or a mapping, not a "
            f"{type(batch).__name__}"
        )

    def predict(self, batch: Batch) -> Prediction:
        targets = self.targets(batch)
        if isinstance(batch, dict):
            own_loss, logits = self._by_keywords(batch)
        else:
            own_loss, logits = None, logits_of(self.call_model(batch))
        if self._loss_function is None and own_loss is not None:
            return Prediction(logits, targets, None, lambda _: own_loss)
        if self._loss_function is None:
            _check_cross_entropy_fits(logits, targets)
        criterion = self._loss_function or nn.CrossEntropyLoss()
        return Prediction(
            logits, targets, criterion, partial(_loss, criterion, targets)
        )

    def _by_keywords(self, batch: dict[str, Any]) -> tuple[Tensor | None, Output]:
        """Run the model on a mapping. Give its own loss, if any, and its logits."""
        model = unwrap(self.model)
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        output = model(**(batch if self._takes_labels else inputs))
        if isinstance(output, Mapping):
            return output.get("loss"), logits_of(output)
        parts = output if type(output) is tuple else (output,)
        if not isinstance(parts[0], Tensor) or parts[0].ndim:
            return getattr(output, "loss", None), logits_of(output)
        if len(parts) > 1 or self._loss_function is None:  # the loss comes first
            return parts[0], parts[1] if len(parts) > 1 else None
        return parts[0], logits_of(model(**inputs))


def input_key(row: Mapping[str, Any]) -> str:
    """Name the input of a row such as ``{"image": ..., "label": ...}``."""
    keys = [key for key in row if key not in LABEL_KEYS]
    if len(keys) > 1:  # an id or a file's name is no input
        keys = [key for key in keys if getattr(row[key], "ndim", 0)]
    if len(keys) != 1:
        raise ValueError(
            f"cannot tell the model's input among {list(row)}: name the keys as the "
            f"arguments of its forward, or give (input, target) pairs"
        )
    return keys[0]


def target_of(sample: Sample) -> Targets:
    """Give a sample's target, or None if it has none, as a list of tokens has not."""
    if isinstance(sample, Mapping):
        return next((sample[key] for key in LABEL_KEYS if key in sample), None)
    if not isinstance(sample, (list, tuple)) or len(sample) < 2:
        return None
    return None if all(isinstance(part, Number) for part in sample) else sample[1]


def _loss(criterion: LossFunction, targets: Targets, logits: Output) -> Tensor:
    return criterion(logits, targets)


def _as_tensor(value: object) -> Any:
    """Convert a list of numbers, which ``default_collate`` would turn on its side."""
    is_list = isinstance(value, list) and all(
        isinstance(leaf, Number) for leaf in tree_leaves(value)
    )
    return torch.tensor(value) if is_list else value


def _check_cross_entropy_fits(logits: Output, targets: Targets) -> None:
    if not isinstance(logits, Tensor) or not isinstance(targets, Tensor):
        cause = (
            "the samples have no labels"
            if targets is None
            else f"it returns a {type(logits).__name__} for {type(targets).__name__} "
            f"targets, as a detector does"
        )
    elif targets.shape not in (logits.shape, logits.shape[:1] + logits.shape[2:]):
        cause = (
            f"logits of shape {list(logits.shape)} lack the classes on axis 1 for "
            f"targets of shape {list(targets.shape)}"
        )
    elif logits.ndim > 2 and targets.shape == logits.shape[:-1]:
        cause = f"the classes of {list(logits.shape)} may be on axis 1 or on the last"
    else:
        return
    raise ValueError(
        f"the model gives no loss of its own in eval mode, and {cause}: pass a "
        f"loss_function"
    )


def _shuffled(data: Any, count: int) -> Subset[Any] | list[Any]:
    """Put the data in random order, unread. Of a stream, keep the first samples."""
    dataset: Any = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(data, DataLoader) and data.batch_sampler is None:
        raise ValueError(
            "a loader with batch_size=None gives whole batches, and the Fisher needs "
            "single samples: pass their dataset"
        )
    if isinstance(dataset, IterableDataset):
        return list(islice(dataset, count))
    if not hasattr(dataset, "__getitem__"):
        raise ValueError(f"data must be a dataset or a DataLoader, got {data!r}")
    indices = list(range(len(dataset)))
    if isinstance(data, DataLoader):  # a copy, since a sampler may have a generator
        sampler: Any = deepcopy(data.batch_sampler, {id(dataset): dataset})
        indices = [index for batch in sampler for index in batch]
    places = torch.randperm(len(indices)).tolist()
    return Subset(dataset, [indices[place] for place in places])
