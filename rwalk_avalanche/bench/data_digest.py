"""A digest of a benchmark's data, from every sample as it is read now."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from ..core.no_trace import own_randomness


def digest_of_streams(train: Sequence[Any], test: Sequence[Any]) -> str:
    """Sixteen hexadecimal digits. Random transforms count by a draw from one seed."""
    total = hashlib.sha256()
    with own_randomness(seed=0):
        for experiences, group in (train, "train"), (test, "eval"):
            for experience in experiences:
                data = experience.dataset.with_transforms(group)
                total.update(
                    f"{len(data)} {hasattr(experience, 'task_labels')}".encode()
                )
                for index in range(len(data)):
                    for part in _contents(data[index]):
                        total.update(part)
    return total.hexdigest()[:16]


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
        yield f"{value.dtype}{value.shape}".encode()
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, (Number, str, bytes, type(None))):
        yield repr(value).encode()
    elif isinstance(value, (Mapping, list, tuple)):
        yield b"%d" % len(value)
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _contents(item)
    elif hasattr(value, "__array_interface__"):  # an array, or an image
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}".encode()
        yield from (
            _contents(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
        )
    else:
        yield pickle.dumps(value)
