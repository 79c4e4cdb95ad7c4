"""The factors of one task, from two passes over its samples in eval mode.

The first pass finds the classes and the layers, and the second sums the factors.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ranks
from ..fisher import examine_loss, gradients_of, refuse_batch_statistics, without_cudnn
from ..likelihood import is_classification
from ..no_trace import own_randomness
from ..parameters import as_real, tracked
from ..samples import Samples
from ..vectorised_fisher import graph_edges
from .factors import Factor, OuterSum
from .layers import Layer, layers_of
from .probes import probe

# A batch has at most so many samples and outputs. Each gives one draw of the diagonal.
_MOST_SAMPLES, _MOST_OUTPUTS = 32, 2**23


class LayerFisher(NamedTuple):
    """G ⊗ A of one layer."""

    layer: Layer
    outputs: Factor  # G
    inputs: Factor  # A
    positions: float  # for each prediction
    is_head: bool


class Estimate(NamedTuple):
    """The Fisher of the layers, and its diagonal for every other parameter."""

    layers: dict[str, LayerFisher]
    diagonal: dict[str, Tensor]


@dataclass
class _Survey:
    classes: set[int] = field(default_factory=set)  # the samples' labels
    called: set[str] = field(default_factory=set)
    shared: set[str] = field(default_factory=set)  # whose weight has another use too
    heads: set[str] = field(default_factory=set)  # the last to run with a matrix


def kronecker_fisher(
    samples: Samples, seed: int, known: Container[str] = ()
) -> Estimate:
    """The mean over the samples of all ranks. Batches that are not finite are left out.

    :param known: the layers to include even if they are frozen or shared by now.
    :raises ValueError: if no batch has a finite gradient.
    """
    refuse_batch_statistics(samples.model)
    with samples.running() as model, without_cudnn(model), torch.enable_grad():
        batches = _batches_of(samples)
        layers = {
            name: layer
            for name, layer in layers_of(model).items()
            if name in known or any(p.requires_grad for p in layer.module.parameters())
        }
        with own_randomness(seed):
            survey = _surveyed(samples, batches(), layers)
            factored = survey.called - {n for n in survey.shared if n not in known}
            sums = _Sums(model, {n: layers[n] for n in sorted(factored)}, seed)
            classes = torch.tensor(sorted(survey.classes), dtype=torch.long)
            with _calls_watched(sums.layers, sums.note_call):
                for batch in batches():
                    sums.add(*probe(samples, batch, classes))
    return sums.estimate(survey.heads)


@torch.no_grad()
def _batches_of(samples: Samples) -> Callable[[], Iterator[Any]]:
    copies, size = 1, _MOST_SAMPLES
    for chunk in samples.chunks[:1]:
        copies, _ = examine_loss(samples, chunk[0])
        logits = samples.predict(samples.load(chunk[:1] * copies)).logits
        if isinstance(logits, Tensor):
            size = min(size, max(1, _MOST_OUTPUTS // max(1, logits.numel())))

    def batches() -> Iterator[Any]:
        for chunk in samples.chunks:
            for start in range(0, len(chunk), size):
                for indices, batch in samples.batches(chunk[start : start + size]):
                    is_lone = len(indices) < copies
                    yield samples.load(indices * copies) if is_lone else batch

    return batches


def _calls_watched(layers: Mapping[str, Layer], note: Callable[..., Any]) -> ExitStack:
    hooks = ExitStack()
    for name, layer in layers.items():
        register = layer.module.register_forward_hook
        hook = register(partial(note, name), prepend=True, with_kwargs=True)
        hooks.enter_context(hook)
    return hooks


def _surveyed(
    samples: Samples, batches: Iterator[Any], layers: Mapping[str, Layer]
) -> _Survey:
    survey = _Survey()
    calls: list[str | None] = []  # None for a weight matrix that is not factored
    inside = {id(own) for layer in layers.values() for own in layer.module.modules()}
    with _calls_watched(layers, lambda name, *_: calls.append(name)) as hooks:
        for module in samples.model.modules():
            has_matrix = any(p.ndim > 1 for p in module.parameters(recurse=False))
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            if has_matrix and not is_scripted and id(module) not in inside:
                hook = module.register_forward_hook(lambda *_: calls.append(None))
                hooks.enter_context(hook)
        for batch in batches:
            calls.clear()
            logits, targets, _, loss = samples.predict(batch)
            if is_classification(logits, targets):
                survey.classes.update(targets.tolist())
            nodes = graph_edges(logits if isinstance(logits, Tensor) else loss(logits))
            uses = Counter(id(getattr(node, "variable", None)) for node in nodes)
            times = Counter(calls)
            survey.called.update(name for name in times if name is not None)
            survey.heads.update(name for name in calls[-1:] if name is not None)
            survey.shared.update(
                name
                for name, layer in layers.items()
                if uses[id(layer.base.weight)] > times[name]
            )
    for other in ranks.gather(vars(survey)):
        for key, values in other.items():
            vars(survey)[key].update(values)
    return survey


class _Sums:
    """Σ a·aᵀ and Σ δ·δᵀ of each layer, and Σ g² of the other parameters.

    The probes of a batch's samples are independent and have a mean of zero. So the
    square of the batch's gradient g is, on average, the sum of the samples' squares.
    """

    def __init__(self, model: nn.Module, layers: dict[str, Layer], seed: int) -> None:
        self.layers, self._parameters = layers, tracked(model)
        inside = {id(p) for own in layers.values() for p in own.module.parameters()}
        others = {n: p for n, p in self._parameters.items() if id(p) not in inside}
        self._squares = {n: _zeros(p, p.shape) for n, p in as_real(others).items()}
        same_on_all_ranks = torch.Generator().manual_seed(seed)
        draw = cache(partial(torch.randn, generator=same_on_all_ranks))
        self._sides = {
            name: [OuterSum(n, _zeros(layer.weight, ()), draw) for n in layer.shape]
            for name, layer in layers.items()
        }
        self._positions: Counter[str] = Counter()
        self._predictions = 0
        self._reached: set[str] = set()
        self._calls: list[tuple[str, Tensor, Tensor]] = []  # inputs and δ, of a batch

    def note_call(
        self, name: str, module: Any, args: Any, kwargs: Any, output: Tensor
    ) -> Tensor:
        """Later operations may work in place, and so get copies."""
        if output.requires_grad:
            inputs = [*args, *kwargs.values()][0].detach().clone()
            output.register_hook(
                lambda d: self._calls.append((name, inputs, d.clone()))
            )
        return output.clone()

    def add(self, value: Tensor, predictions: int) -> None:
        self._calls.clear()
        gradients = gradients_of(value, self._parameters, retain_graph=False)
        parts = [*gradients.values(), *(t for _, *own in self._calls for t in own)]
        if not parts or not all(part.isfinite().all() for part in parts):
            return
        self._predictions += predictions
        with torch.no_grad(), torch.autocast(parts[0].device.type, enabled=False):
            for name in gradients.keys() & self._squares.keys():
                self._squares[name] += gradients[name].to(self._squares[name]).square()
                self._reached.add(name)
            for name, inputs, deltas in self._calls:
                rows, weight, deltas = self.layers[name].rows(inputs, deltas)
                self._sides[name][0].add(deltas)
                self._sides[name][1].add(rows, weight)
                self._positions[name] += len(deltas)

    def estimate(self, heads: Container[str]) -> Estimate:
        by_rank = ranks.gather((self._predictions, self._positions, self._reached))
        count = sum(own for own, _, _ in by_rank)
        positions = sum((own for _, own, _ in by_rank), Counter[str]())
        reached = {name for _, _, own in by_rank for name in own}
        if not count:
            raise ValueError(
                "the Kronecker Fisher would be zero: in eval mode, the model's outputs "
                "have no finite gradient, as when training has diverged"
            )
        totals = (t for own in self._sides.values() for s in own for t in s.totals)
        ranks.sum_in_place([*self._squares.values(), *totals])
        layers = {}
        for name in sorted(positions):
            outputs, inputs = (side.factor() for side in self._sides.pop(name))
            layers[name] = LayerFisher(
                self.layers[name],
                outputs.scaled(1 / count),
                inputs.scaled(1 / positions[name]),
                positions[name] / count,
                name in heads,
            )
        diagonal = {n: s.div_(count) for n, s in self._squares.items() if n in reached}
        return Estimate(layers, diagonal)


def _zeros(like: Tensor, shape: Any) -> Tensor:
    return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))
