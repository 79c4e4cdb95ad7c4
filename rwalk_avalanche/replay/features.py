"""One pass over samples that yields a value for each, from logits and features."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._base.labels import class_labels
from .._base.parameters import find_layer
from .._base.samples import Prediction, Samples
from .._base.types import Output


@dataclass
class Observation:
    """What one batch showed."""

    samples: Samples
    layer_name: str | None
    prediction: Prediction = field(init=False)
    classifier: Any = None  # the last layer that ran with a weight matrix
    classifier_input: Tensor | None = None
    layer_output: Tensor | None = None

    @property
    def labels(self) -> Tensor:
        return class_labels(self.prediction.targets, self.prediction.criterion)

    @property
    def layer(self) -> Tensor:
        """Give the named layer's output."""
        if self.layer_output is None:
            raise ValueError(f"layer {self.layer_name!r} gave no tensor")
        return self.layer_output

    @property
    def features(self) -> Tensor:
        """Give φ(x): the named layer's output, or else the classifier's input."""
        if self.layer_name is not None:
            return self.layer.flatten(1)
        if self.classifier_input is None:
            raise ValueError("found no classifier layer in the model: pass layer_name")
        return self.classifier_input.flatten(1)

    @property
    def logits(self) -> Tensor:
        """Give the output, with −inf for masked classes, and without padding."""
        logits = self.prediction.logits
        if not isinstance(logits, Tensor):
            raise ValueError(
                f"this rule needs logits, and the model's output is a "
                f"{type(logits).__name__} that has none by that name"
            )
        if logits.ndim == 1 or logits.shape[1] == 1:  # one logit for two classes
            if isinstance(self.prediction.criterion, nn.BCELoss):
                logits = logits.logit(torch.finfo(logits.dtype).eps)
            return nn.functional.pad(logits.reshape(-1, 1), (1, 0))
        masked = self.samples.masked_logits(logits, self.labels, self.classifier)
        is_empty = masked.isneginf().all(1, keepdim=True)  # as for an untrained class
        return torch.where(is_empty, logits, masked)


def has_matrix(module: nn.Module) -> bool:
    """Tell whether the module has a weight with two or more axes."""
    return getattr(getattr(module, "weight", None), "ndim", 0) >= 2


@torch.no_grad()
def observe(
    samples: Samples,
    read: Callable[[Observation], Tensor],
    layer: str | None,
    with_graph: bool = False,
) -> Tensor:
    """Join ``read`` of each batch, in the order of ``samples``, at least one.

    :param with_graph: whether ``read`` needs gradients of the prediction.
    """
    seen = Observation(samples, layer)

    def note_classifier(module: nn.Module, args: Any, output: Any) -> None:
        if args:
            seen.classifier, seen.classifier_input = module, args[0]

    def note_layer(module: nn.Module, args: object, output: Output) -> None:
        if isinstance(output, Tensor):
            seen.layer_output = output.clone()  # an in-place activation may follow

    order: list[int] = []
    values = []
    with samples.running() as model, ExitStack() as hooks:
        if layer is not None:
            named = find_layer(model, layer)
            hooks.enter_context(named.register_forward_hook(note_layer))
        for module in model.modules():
            if has_matrix(module):
                hooks.enter_context(module.register_forward_hook(note_classifier))
        for indices, batch in samples.all_batches():
            with torch.set_grad_enabled(with_graph):
                seen.prediction = samples.predict(batch)
            values.append(read(seen))
            order += indices
    if len({value.shape[1:] for value in values}) > 1:
        raise ValueError(
            "the features differ in shape from sample to sample: give as layer_name a "
            "layer whose output does not"
        )
    joined = torch.cat(values)
    if not joined.isfinite().all():
        raise ValueError(
            "cannot remember this task: the model's outputs are not finite"
        )
    if order == sorted(order):
        return joined
    return joined[torch.tensor(order).argsort()]


@torch.no_grad()
def layers_up_to(samples: Samples, name: str) -> list[nn.Module]:
    """List the layers that have run, on the first sample, when the named one ends."""
    ended: list[nn.Module] = []
    with samples.running() as model, ExitStack() as hooks:
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hook = layer.register_forward_hook(
                    lambda module, *_: ended.append(module)
                )
                hooks.enter_context(hook)
        samples.predict(samples.load([samples.chunks[0][0]]))
    return ended[: ended.index(find_layer(samples.model, name)) + 1]
