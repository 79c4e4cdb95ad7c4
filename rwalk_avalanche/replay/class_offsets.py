"""Making up, in the loss, for how often each class trains."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .._base.labels import Heads, TaskClass, class_table, head_rows


class ClassBalance:
    """Offsets on the logits, or weights on the samples, from class counts.

    :param counts: n, for each (head, label).
    :param learnt: the classes of earlier tasks, whether or not they have a count.
    """

    def __init__(
        self, counts: Mapping[TaskClass, float], learnt: Iterable[TaskClass] = ()
    ) -> None:
        self.counts, self.learnt = dict(counts), list(learnt)
        self._tables: dict[str, Tensor] = {}

    def _table(self, kind: str, logits: Tensor) -> Tensor:
        known, counts = self._tables.get(kind), self.counts
        if known is None or known.shape[1] != logits.shape[1]:
            if kind == "weights":
                weights = {key: max(counts.values()) / n for key, n in counts.items()}
                known = class_table(weights, 1.0, logits)
            else:
                offsets = dict.fromkeys(self.learnt, -math.inf)
                offsets.update({key: math.log(n) for key, n in counts.items()})
                known = class_table(offsets, math.nan, logits)  # NaN: still to come
        self._tables[kind] = known.to(logits.device)
        return self._tables[kind]

    def offsets(
        self, logits: Tensor, heads: Heads, labels: Tensor | None, in_loss: bool = True
    ) -> Tensor:
        """Give log n_c for logit c (Menon et al., 2021), or −inf if n_c is 0.

        :param in_loss: whether a class that is still to come trains where it would be
            predicted. It then counts as the most frequent class. Pushing it down any
            further would make it hard to learn later.
        """
        table = self._table("offsets", logits)
        offsets = table[head_rows(heads, table)]
        is_to_come = offsets.isnan()
        offsets = offsets.masked_fill(is_to_come, -math.inf)
        if in_loss:
            values = logits.detach()
            best_seen = values.masked_fill(is_to_come, -math.inf).amax(1, keepdim=True)
            most_frequent = offsets.amax(-1, keepdim=True)
            would_win = values > best_seen
            offsets = torch.where(would_win, most_frequent, offsets)
        if labels is None:
            return offsets
        # A label that was not counted, which another plugin may add, counts once.
        is_label = (
            torch.arange(logits.shape[1], device=labels.device) == labels[:, None]
        )
        return torch.where(is_label, offsets.nan_to_num(neginf=0), offsets)

    def weights(self, logits: Tensor, heads: Heads, labels: Tensor) -> Tensor:
        """Give max n / n_y for each sample."""
        table = self._table("weights", logits)
        return table[head_rows(heads, table), labels.clamp(min=0)]
