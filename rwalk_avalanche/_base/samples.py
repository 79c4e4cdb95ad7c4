"""The one way to run a model on samples: for the Fisher, features and selection.

Each driver has a subclass, which knows how its users load a batch and get a loss.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .no_trace import evaluation_mode, use_training_heads
from .outputs import OutputForm
from .types import Batch, Output, Sample, Targets


class Prediction(NamedTuple):
    """What a model made of a batch.

    :ivar logits: its output, or the ``logits`` of an output that has them.
    :ivar criterion: the function of logits and targets that the loss is, or None where
        the model or the strategy has a loss of its own.
    :ivar loss: gives the batch's loss, from logits that may have been adjusted.
    """

    logits: Any
    targets: Any
    criterion: Any
    loss: Callable[[Any], Tensor]


class Samples(ABC):
    """Samples, by index, and a model to run on them.

    :ivar chunks: all indices, in groups that fit in one batch.
    :ivar spare_chunks: likewise, the data that was not drawn. Only its labels are read.
    :ivar is_stacked: whether a batch is its samples side by side, without padding.
    """

    model: nn.Module
    chunks: list[list[int]]
    spare_chunks: Sequence[list[int]] = ()
    is_stacked: bool

    @abstractmethod
    def read(self, index: int) -> Sample:
        """Read one sample."""

    @abstractmethod
    def collate(self, samples: list[Sample]) -> Batch:
        """Make their batch, on the model's device."""

    @abstractmethod
    def targets(self, batch: Batch) -> Targets:
        """Get a batch's targets, or None if it has none, inside :meth:`running`."""

    @abstractmethod
    def predict(self, batch: Batch) -> Prediction:
        """Run the model, inside :meth:`running`."""

    @contextmanager
    def running(self) -> Iterator[nn.Module]:
        """Give the bare model in eval mode, and leave no trace of the block."""
        with evaluation_mode(self.model) as model:
            use_training_heads(model)
            yield model

    def adjusted(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Give the logits as the training loss has them, with −inf if masked."""
        return logits

    def masked_logits(
        self, outputs: Tensor, labels: Tensor, classifier: nn.Module | None
    ) -> Tensor:
        """Give logits for outputs of any form, with −inf where there is no class."""
        logits = OutputForm.of(outputs).logits(outputs)
        is_out = self.adjusted(logits.detach(), labels).isneginf()
        is_out |= self.unused_outputs(outputs, classifier)
        return logits.masked_fill(is_out, -torch.inf)

    def unused_outputs(self, logits: Tensor, classifier: nn.Module | None) -> Tensor:
        """Mark the logits that stand for no class, such as a head's padding."""
        return torch.zeros_like(logits, dtype=torch.bool)

    def load(self, indices: Sequence[int]) -> Batch:
        """Batch samples of one shape. An index that repeats gives equal copies."""
        samples = {index: self.read(index) for index in dict.fromkeys(indices)}
        return self.collate([samples[index] for index in indices])

    def batches(self, chunk: list[int]) -> Iterator[tuple[list[int], Batch]]:
        """Load the chunk as a batch for each shape of sample, with its indices."""
        by_shape = defaultdict(list)
        for index in chunk:
            sample = self.read(index)
            by_shape[_shape(sample)].append((index, sample))
        for alike in by_shape.values():
            yield [index for index, _ in alike], self.collate([s for _, s in alike])

    def all_batches(self) -> Iterator[tuple[list[int], Batch]]:
        """Load the :meth:`batches` of every chunk."""
        for chunk in self.chunks:
            yield from self.batches(chunk)


def in_chunks(indices: Sequence[int], size: int) -> list[list[int]]:
    """Split the indices into runs of ``size``, of which the last may be shorter."""
    return [list(indices[i : i + size]) for i in range(0, len(indices), size)]


def _shape(value: Sample) -> Any:
    if isinstance(value, Mapping):
        return tuple((key, _shape(item)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return tuple(map(_shape, value))
    return tuple(getattr(value, "shape", ()))


def logits_of(output: Output) -> Any:
    """Give the ``logits`` of an output that names them, and otherwise the output."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)
