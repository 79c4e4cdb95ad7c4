"""Working together with the other processes of ``torch.distributed``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, distributed


def world_size() -> int:
    """Count the processes."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def own_share(items: list[Any]) -> list[Any]:
    """Take this process's part of a list that all of them have."""
    return items[distributed.get_rank() :: world_size()] if world_size() > 1 else items


def gather(value: object) -> list[Any]:
    """Collect each process's ``value``."""
    values = [value] * world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def sum_in_place(tensors: Iterable[Tensor]) -> None:
    """Sum each tensor over the processes, on a device that the backend takes.

    NCCL refuses the CPU, where a trainer may have put the model by now.
    """
    if world_size() == 1:
        return
    kinds = [pair.split(":")[0] for pair in distributed.get_backend_config().split(",")]
    for tensor in tensors:
        summed = tensor if tensor.device.type in kinds else tensor.to(kinds[0])
        distributed.all_reduce(summed)
        tensor.copy_(summed)
