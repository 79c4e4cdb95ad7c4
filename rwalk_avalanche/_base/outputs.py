"""The three forms in which models give class scores, and offsets on any of them."""

from __future__ import annotations

from enum import Enum, auto

import torch
from torch import Tensor


class OutputForm(Enum):
    """What a model's last operation has made of its logits."""

    LOGITS = auto()
    LOG_PROBABILITIES = auto()
    PROBABILITIES = auto()

    @classmethod
    def of(cls, outputs: Tensor) -> OutputForm:
        """Tell the form by its definition: probabilities sum to 1 in every row."""
        if outputs.shape[1] < 2 or not outputs.is_floating_point():
            return cls.LOGITS
        tolerance = max(1e-5, 4 * torch.finfo(outputs.dtype).eps)
        values = outputs.detach().float()
        if (values.logsumexp(1).abs() < tolerance).all():
            return cls.LOG_PROBABILITIES
        if ((values.sum(1) - 1).abs() < tolerance).all() and (values >= 0).all():
            return cls.PROBABILITIES
        return cls.LOGITS

    def logits(self, outputs: Tensor) -> Tensor:
        """Give logits whose softmax is the distribution that ``outputs`` stand for."""
        if self is OutputForm.PROBABILITIES:
            return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()
        return outputs

    def shifted(self, outputs: Tensor, offsets: Tensor) -> Tensor:
        """Compute what the model would give with ``offsets`` added to its logits."""
        logits = self.logits(outputs) + offsets
        if self is OutputForm.LOG_PROBABILITIES:
            return logits.log_softmax(1)
        if self is OutputForm.PROBABILITIES:  # their loss takes a logarithm
            return logits.softmax(1).clamp(min=torch.finfo(logits.dtype).tiny)
        return logits
