"""The per-sample Fisher of a plain torch dataset or loader."""

from __future__ import annotations

from itertools import islice
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset, default_collate

from .checks import check_count
from .fisher import per_sample_fisher
from .likelihood import (
    expected_terms,
    is_classification,
    is_cross_entropy,
    log_likelihood,
)
from .no_trace import own_randomness
from .parameters import unwrap

LossFunction = Callable[[Any, Any], Tensor]
_CHUNK = 32  # samples at one time, where no loader says what fits


def fisher_of_data(
    model: nn.Module,
    data: Any,
    loss_function: LossFunction | None,
    exact: bool,
    samples: int,
    seed: int,
    call_model: Callable[[Any], Any] | None = None,
) -> dict[str, Tensor]:
    """The Fisher on ``samples`` random samples of a dataset or ``DataLoader``.

    A batch is ``(input, target, ...)``, or a mapping of the model's keyword arguments
    and ``labels``.

    :param call_model: gives the output for a batch of one sample, in place of that.
    """
    criterion = loss_function or nn.CrossEntropyLoss()
    device = next(model.parameters()).device
    with own_randomness(seed):
        chosen, collate = _choose_samples(data, check_count("samples", samples, low=1))
    if not chosen:
        raise ValueError("the data for the per-sample Fisher has no samples")

    def load(indices: Sequence[int]) -> Any:
        batch = collate([chosen[index] for index in indices])
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)

    def forward(batch: Any) -> Any:
        if call_model is not None:
            output = call_model(batch)
        elif isinstance(batch, dict):
            output = unwrap(model)(**{k: v for k, v in batch.items() if k != "labels"})
        else:
            output = unwrap(model)(batch[0])
        return getattr(output, "logits", output)

    def terms(batch: Any, output: Any) -> Tensor:
        target = batch["labels"] if isinstance(batch, dict) else batch[1]
        if exact:
            return expected_terms(output, target, criterion)
        if is_cross_entropy(criterion) and is_classification(output, target):
            return log_likelihood(output, target)
        return criterion(output, target).mean()[None]

    size = getattr(data, "batch_size", None) or _CHUNK
    chunks = [chunk.tolist() for chunk in torch.arange(len(chosen)).split(size)]
    return per_sample_fisher(
        model,
        load,
        forward,
        terms,
        chunks,
        stackable=collate is default_collate and call_model is None,
        distributed=torch.distributed.is_initialized(),
    )


def _choose_samples(data: Any, count: int) -> tuple[list[Any], Any]:
    """Random samples, or the first of a stream, and the function that batches them."""
    collate = getattr(data, "collate_fn", None) or default_collate
    dataset: Any = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset):
        return list(islice(dataset, count)), collate
    if not hasattr(dataset, "__getitem__"):
        raise ValueError(f"data must be a dataset or a DataLoader, got {data!r}")
    if isinstance(data, DataLoader) and data.batch_sampler is not None:
        indices = [index for batch in data.batch_sampler for index in batch]
    else:
        indices = list(range(len(dataset)))
    places = torch.randperm(len(indices))[:count].tolist()
    return [dataset[indices[place]] for place in places], collate
