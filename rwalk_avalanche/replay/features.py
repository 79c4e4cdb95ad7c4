"""One pass over a dataset that yields a value a sample, from logits and features."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor, nn

from .._avalanche.extra_passes import BatchReader, batch_targets, evaluating, predict
from .._avalanche.labels import class_labels
from .._avalanche.strategies import Strategy, criterion_of, is_multi_task
from ..core.parameters import plain_name
from ..plugins.loss_shaping import shaped_logits


@dataclass
class Observation:
    """What one batch showed."""

    strategy: Strategy
    output: Tensor | None = None
    classifier: Any = None  # the last layer that ran with a weight matrix
    classifier_input: Tensor | None = None
    layer_name: str | None = None
    layer_output: Tensor | None = None

    @property
    def labels(self) -> Tensor:
        return class_labels(batch_targets(self.strategy), criterion_of(self.strategy))

    @property
    def layer(self) -> Tensor:
        """The named layer's output."""
        if self.layer_output is None:
            raise ValueError(f"layer {self.layer_name!r} gave no tensor")
        return self.layer_output

    @property
    def features(self) -> Tensor:
        """φ(x): the named layer's output, or else the classifier's input."""
        if self.layer_name is not None:
            return self.layer.flatten(1)
        if self.classifier_input is None:
            raise ValueError("found no classifier layer in the model: pass layer_name")
        return self.classifier_input.flatten(1)

    @property
    def logits(self) -> Tensor:
        """The output, with −inf for masked classes, and without padding."""
        assert self.output is not None
        logits, model = self.output, self.strategy.model
        if logits.ndim == 1 or logits.shape[1] == 1:  # one logit for two classes
            return nn.functional.pad(logits.reshape(-1, 1), (1, 0))
        out = shaped_logits(self.strategy, logits, self.labels).isneginf()
        for module in model.modules():
            if getattr(module, "masking", False) and hasattr(module, "mask_value"):
                out |= (logits == module.mask_value).all(0)
        if is_multi_task(model) and self.classifier is not None:
            out[:, len(self.classifier.weight) :] = True
        out &= ~out.all(1, keepdim=True)  # nothing left, as for a class never trained
        return logits.masked_fill(out, -torch.inf)


def find_layer(model: nn.Module, name: str) -> nn.Module:
    """The submodule of this name, or an error that lists the names."""
    modules = {plain_name(path): module for path, module in model.named_modules()}
    if name not in modules:
        known = ", ".join(filter(None, modules))
        raise ValueError(f"the model has no layer {name!r}; it has {known}")
    return modules[name]


@torch.no_grad()
def observe(
    strategy: Strategy,
    data: Any,
    read: Callable[[Observation], Tensor],
    layer: str | None,
) -> Tensor:
    """``read`` of each batch, joined in the order of ``data``, which is not empty."""
    seen = Observation(strategy, layer_name=layer)

    def note_classifier(module: nn.Module, args: Any, output: Any) -> None:
        if args:
            seen.classifier, seen.classifier_input = module, args[0]

    def note_layer(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            seen.layer_output = output.clone()  # an in-place activation may follow

    order: list[int] = []
    values = []
    with evaluating(strategy) as model, ExitStack() as hooks:
        if layer is not None:
            named = find_layer(model, layer)
            hooks.enter_context(named.register_forward_hook(note_layer))
        for module in model.modules():
            if getattr(getattr(module, "weight", None), "ndim", 0) >= 2:
                hooks.enter_context(module.register_forward_hook(note_classifier))
        reader = BatchReader(strategy, data)
        for indices in reader.chunks():
            reader.load(indices)
            seen.output = predict(strategy)
            values.append(read(seen))
            order += indices
    joined = torch.cat(values)
    if not joined.isfinite().all():
        raise ValueError(
            "cannot remember this task: the model's outputs are not finite"
        )
    if order == sorted(order):
        return joined
    return joined[torch.tensor(order).argsort()]
