"""A model as a linear head on features, now and at the weights that it had earlier."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._base import ranks
from .._base.labels import class_labels
from .._base.outputs import OutputForm
from .._base.parameters import (
    find_layer,
    in_single_or_more,
    named_modules,
    plain_name,
    unwrap,
)
from .._base.samples import Samples


def _refusal(cause: str) -> ValueError:
    return ValueError(f"cannot solve this head: {cause}")


def head_name(model: nn.Module, layer_name: str | None) -> str:
    """Name the head: ``layer_name``, or else the model's last linear layer."""
    if layer_name is None:
        layers = named_modules(model).items()
        names = [name for name, layer in layers if isinstance(layer, nn.Linear)]
        if not names:
            raise _refusal("the model has no torch.nn.Linear layer")
        layer_name = names[-1]
    layer = find_layer(model, layer_name)
    if not isinstance(layer, nn.Linear):
        raise _refusal(f"{layer_name!r} is a {type(layer).__name__}, not a Linear")
    if not {"weight", "bias"} <= dict(layer.named_parameters(recurse=False)).keys():
        raise _refusal(f"{layer_name!r} needs a plain weight and a bias")
    uses = [
        p is layer.weight for _, p in model.named_parameters(remove_duplicate=False)
    ]
    if sum(uses) > 1:
        raise _refusal(f"{layer_name!r} shares its weight with another layer")
    return layer_name


def backbone_tensors(model: nn.Module, head: nn.Linear) -> dict[str, Tensor]:
    """Get the parameters and buffers that the features can depend on."""
    bare = unwrap(model)
    return {
        plain_name(name): tensor
        for name, tensor in (*bare.named_parameters(), *bare.named_buffers())
        if tensor is not head.weight
        and tensor is not head.bias
        and not is_lazy(tensor)
        and tensor.is_floating_point()
    }


@contextmanager
def with_values(
    tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]
) -> Iterator[None]:
    """Give the tensors these values for the block."""

    def assign(new_values: Mapping[str, Tensor]) -> None:
        for name, value in new_values.items():
            tensors[name].detach().copy_(value)
        torch.clear_autocast_cache()  # which has the weights as they were

    current = {name: tensors[name].detach().clone() for name in values}
    try:
        assign(values)
        yield
    finally:
        assign(current)


def features_and_labels(
    samples: Samples, batch: Any, head: nn.Linear
) -> tuple[Tensor, Tensor]:
    """Run the model, and check that the head's output is what it predicts from."""
    calls: list[tuple[Tensor, Tensor]] = []

    def note(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        calls.append(([*args, *kwargs.values()][0], output.clone()))

    with head.register_forward_hook(note, with_kwargs=True):
        outputs, targets, criterion, _ = samples.predict(batch)
    labels = class_labels(targets, criterion)
    if len(calls) != 1:
        raise _refusal(f"it runs {len(calls)} times in a pass. Pass layer_name")
    ((features, logits),) = calls
    if features.shape[:-1] != labels.shape:
        raise _refusal(
            f"its input has shape {list(features.shape)}, not a row a sample"
        )
    if not features.isfinite().all():
        raise _refusal("the features are not finite")
    if not isinstance(outputs, Tensor) or outputs.shape != logits.shape:
        raise _refusal("its output is not the model's logits. Pass layer_name")
    # Avalanche masks the classes to come, and a softmax or a temperature may follow.
    is_used = ~samples.unused_outputs(outputs, None)
    given = OutputForm.of(outputs).logits(outputs).where(is_used, -torch.inf)
    chosen = logits.where(is_used, -torch.inf).argmax(1, keepdim=True)
    if (given.gather(1, chosen)[:, 0] < given.amax(1)).any():
        raise _refusal("the model does not predict by its largest output")
    return in_single_or_more(features), labels


def features_then_and_now(
    samples: Samples, head: nn.Linear, earlier: Mapping[str, Tensor]
) -> Iterator[tuple[Tensor | None, Tensor, Tensor]]:
    """Give this rank's batches: features then, features now, and labels.

    :param earlier: the values that the backbone had then, of those that have changed.
        If there are none, the features then are None.
    """
    tensors = backbone_tensors(samples.model, head)
    with samples.running():
        for chunk in ranks.own_share(samples.chunks):
            for _, batch in samples.batches(chunk):
                now, labels = features_and_labels(samples, batch, head)
                then = None
                if earlier:
                    with with_values(tensors, earlier):
                        then, _ = features_and_labels(samples, batch, head)
                yield then, now, labels
