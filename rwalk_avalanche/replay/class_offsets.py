"""Making up, in the loss, for how often each class trains."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.labels import Heads, TaskClass, class_table, head_rows


class ClassBalance:
    """Offsets on the logits, or weights on the samples, from class counts.

    :param counts: n, for each (head, label).
    """

    def __init__(self, counts: Mapping[TaskClass, float]) -> None:
        self.counts = dict(counts)
        self._tables: dict[str, Tensor] = {}

    def _table(self, kind: str, logits: Tensor) -> Tensor:
        known, counts = self._tables.get(kind), self.counts
        if known is None or known.shape[1] != logits.shape[1]:
            if kind == "weights":
                weights = {key: max(counts.values()) / n for key, n in counts.items()}
                known = class_table(weights, 1.0, logits)
            else:
                offsets = {key: math.log(n) for key, n in counts.items()}
                known = class_table(offsets, -math.inf, logits)
        self._tables[kind] = known.to(logits.device)
        return self._tables[kind]

    def offsets(self, logits: Tensor, heads: Heads, labels: Tensor) -> Tensor:
        """log n_c for logit c (Menon et al., 2021), or −inf if n_c is 0."""
        table = self._table("offsets", logits)
        offsets = table[head_rows(heads, table)]
        # A label that was not counted, which another plugin may add, counts once.
        own = torch.arange(logits.shape[1], device=labels.device) == labels[:, None]
        return torch.where(own, offsets.nan_to_num(neginf=0), offsets)

    def weights(self, logits: Tensor, heads: Heads, labels: Tensor) -> Tensor:
        """max n / n_y for each sample."""
        table = self._table("weights", logits)
        return table[head_rows(heads, table), labels.clamp(min=0)]
