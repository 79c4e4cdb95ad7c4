"""The Kronecker-factored Fisher (Martens and Grosse, 2015; Ritter et al., 2018).

Every weight with two or more axes is a matrix W, outputs by inputs, whose first column
is its bias. Q is the gradient at W of a random probe of the outputs (``probes``). As in
Shampoo (Gupta et al., 2018), the factors are the partial traces of W's Fisher::

    G = Σ Q·Qᵀ / predictions              A = Σ Qᵀ·Q, scaled to a trace of 1
    penalty = tr(G·ΔW·A·ΔWᵀ)              gradient = 2·G·ΔW·A,  with ΔW = W − W*
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import ranks
from .._base.labels import is_classification
from .._base.no_trace import seeded
from .._base.parameters import named_parameters, real_view, tracked
from .._base.samples import Samples
from .._base.types import Batch
from .diagonal import examine_loss, gradients_of, refuse_batch_statistics, without_cudnn
from .factors import Factor, OuterSum, ranks_for
from .layers import Layer, layers_of
from .likelihood import Probe, probe

# The samples are split into so many groups. Each group's gradient is one draw of Q.
_DRAWS = 64
# A batch has at most so many samples, and so many outputs.
_MOST_SAMPLES, _MOST_OUTPUTS = 32, 2**23
_USUAL_LOGIT_VARIANCE = 8.0  # it stands in for models that are not classifiers


class LayerFisher(NamedTuple):
    """The two partial traces of one layer's Fisher."""

    outputs: Factor  # G
    inputs: Factor  # A, with a trace of 1
    is_head: bool


class Estimate(NamedTuple):
    """The Fisher of the layers, and its diagonal for every other parameter.

    :ivar logit_variance: a classifier's variance over its classes, as a mean over the
        samples.
    """

    layers: dict[str, LayerFisher]
    diagonal: dict[str, Tensor]
    logit_variance: float | None = None

    def relative_scale(self) -> float:
        """Compute the factor that lets one λ suit all networks.

        The blocks leave out how layers add up, which can be by their number. And a
        change of the logits matters in proportion to how far apart they are.
        """
        variance = self.logit_variance
        if variance is None:
            variance = _USUAL_LOGIT_VARIANCE
        return max(1, len(self.layers)) / max(1, variance)


def kronecker_fisher(
    samples: Samples,
    seed: int,
    known: Container[str] = (),
    holds_all_classes: bool = False,
) -> Estimate:
    """Estimate the mean over the samples of all ranks, without non-finite batches.

    :param known: the layers to include even if they are frozen by now.
    :param holds_all_classes: whether to probe a classifier's every output, and not
        only those of the classes that the data has.
    :raises ValueError: if no batch has a finite gradient.
    """
    refuse_batch_statistics(samples.model)
    draw_size = math.ceil(sum(map(len, samples.chunks)) / _DRAWS)
    with samples.running() as model, without_cudnn(model), seeded(seed):
        sums = _Sums(model, layers_of(model, known), seed)
        copies, batch_size, is_classifier = _examine(samples, draw_size)
        classes = None
        if not holds_all_classes:
            found = ranks.gather(_classes_of_data(samples) if is_classifier else set())
            classes = torch.tensor(sorted(set().union(*found)), dtype=torch.long)
        with torch.enable_grad(), sums.taking_gradients():
            in_draw = 0
            for size, batch in _batches(samples, batch_size, copies):
                sums.add(probe(samples, batch, classes))
                in_draw += size
                if in_draw >= draw_size:
                    sums.end_draw()
                    in_draw = 0
            sums.end_draw()
    return sums.estimate()


@torch.no_grad()
def _examine(samples: Samples, draw_size: int) -> tuple[int, int, bool]:
    """Find the copies that a sample needs, the batch size, and if it has classes."""
    if not samples.chunks:  # this rank's share is empty
        return 1, 1, False
    first = samples.chunks[0][0]
    copies, _ = examine_loss(samples, first)
    logits, targets, _, _ = samples.predict(samples.load([first] * copies))
    size = min(_MOST_SAMPLES, draw_size)
    if isinstance(logits, Tensor):
        fitting = max(1, _MOST_OUTPUTS // max(1, logits.numel()))
        # Samples with so many outputs, as a language model's, need fewer draws.
        size = fitting if fitting < _MOST_SAMPLES else size
    return copies, size, is_classification(logits, targets)


def _classes_of_data(samples: Samples) -> set[int]:
    """Read the samples' labels, and then others for as long as some class is rare.

    The share of the data whose class is still unseen is about the share of the labels
    that were seen just once (Good, 1953).
    """
    counts: Counter[int] = Counter()
    for place, chunk in enumerate([*samples.chunks, *samples.spare_chunks]):
        if place >= len(samples.chunks) and min(counts.values()) > 1:
            break
        for _, batch in samples.batches(chunk):
            counts.update(samples.targets(batch).flatten().tolist())
    return set(counts)


def _batches(samples: Samples, size: int, copies: int) -> Iterator[tuple[int, Batch]]:
    """Load batches of at most ``size`` samples, and give each after its length."""
    for chunk in samples.chunks:
        for start in range(0, len(chunk), size):
            for indices, batch in samples.batches(chunk[start : start + size]):
                if len(indices) < copies:
                    batch = samples.load(indices * copies)
                yield len(indices), batch


class _Sums:
    """Σ Q·Qᵀ and Σ Qᵀ·Q of each layer, and Σ g² of the other parameters.

    The probes of different samples are independent and have a mean of zero. So the
    square of a group's gradient is, on average, the sum of its samples' squares.
    """

    def __init__(self, model: nn.Module, layers: dict[str, Layer], seed: int) -> None:
        self._layers = layers
        self._names = {id(p): name for name, p in named_parameters(model).items()}
        inside = {id(p) for layer in layers.values() for p in layer.parameters}
        others = {n: p for n, p in tracked(model).items() if id(p) not in inside}
        stored = (p for layer in layers.values() for p in layer.stored)
        self._parameters = {**others, **{self._names[id(p)]: p for p in stored}}
        self._squares = {n: _zeros(p, real_view(p).shape) for n, p in others.items()}
        same_on_all_ranks = torch.Generator().manual_seed(seed)
        draw = cache(partial(torch.randn, generator=same_on_all_ranks))
        self._sides = {
            name: [
                OuterSum(width, rank, _zeros(layer.weight, ()), draw)
                for width, rank in zip(layer.shape, ranks_for(layer))
            ]
            for name, layer in layers.items()
        }
        self._gradients: dict[str, Tensor] = {}  # of the draw under way
        self._arrivals: list[str] = []  # of the layers' gradients, in a backward pass
        self._predictions = 0
        self._logit_variances: list[float] = []  # of each batch, summed over it
        self._reached: set[str] = set()
        self._heads: set[str] = set()

    @contextmanager
    def taking_gradients(self) -> Iterator[None]:
        """Let frozen weights have gradients, as the base of a LoRA layer needs."""
        with ExitStack() as undo:
            for name, layer in self._layers.items():
                for parameter in layer.stored:
                    undo.callback(parameter.requires_grad_, parameter.requires_grad)
                    parameter.requires_grad_()
                note = partial(self._note_arrival, name)
                undo.enter_context(layer.stored[0].register_hook(note))
            yield

    def _note_arrival(self, name: str, gradient: Tensor) -> None:
        self._arrivals.append(name)

    def add(self, probe: Probe) -> None:
        """Add a batch's gradient to the draw, unless it is not finite."""
        self._arrivals.clear()
        gradients = gradients_of(probe.value, self._parameters, retain_graph=False)
        totals = [gradient.sum(dtype=torch.float32) for gradient in gradients.values()]
        if not totals or not torch.stack(totals).isfinite().all():
            return
        self._predictions += probe.predictions
        self._reached.update(gradients)
        if probe.logit_variance is not None:
            self._logit_variances.append(float(probe.logit_variance))
        # The head is the layer that ran last, if its rows are the model's outputs.
        if self._arrivals and self._layers[self._arrivals[0]].shape[0] in probe.widths:
            self._heads.add(self._arrivals[0])
        for name in list(gradients):
            gradient = gradients.pop(name)
            earlier = self._gradients.get(name)
            self._gradients[name] = gradient if earlier is None else earlier + gradient

    @torch.no_grad()
    def end_draw(self) -> None:
        """Add the squares of the gradients that :meth:`add` has summed."""
        gradients, self._gradients = self._gradients, {}
        for name in gradients.keys() & self._squares.keys():
            self._squares[name] += gradients[name].to(self._squares[name]).square()
        for name, layer in self._layers.items():
            if self._names[id(layer.stored[0])] in gradients:
                with torch.autocast(layer.weight.device.type, enabled=False):
                    q = self._gradient_matrix(layer, gradients)
                    self._sides[name][0].add(q.T)
                    self._sides[name][1].add(q)

    def _gradient_matrix(self, layer: Layer, gradients: Mapping[str, Tensor]) -> Tensor:
        found = [(gradients.get(self._names[id(p)]), p) for p in layer.stored]
        parts = [torch.zeros_like(p) if g is None else g for g, p in found]
        return layer.as_matrix(*parts)

    def estimate(self) -> Estimate:
        """Join the sums of all ranks, and turn them into means."""
        by_rank = ranks.gather((self._predictions, self._reached, self._heads))
        count = sum(predictions for predictions, _, _ in by_rank)
        reached = {name for _, names, _ in by_rank for name in names}
        heads = {name for _, _, names in by_rank for name in names}
        if not count:
            raise ValueError(
                "the Kronecker Fisher would be zero: in eval mode, the model's outputs "
                "have no finite gradient, as when training has diverged"
            )
        sides = (side for pair in self._sides.values() for side in pair)
        totals = (total for side in sides for total in side.totals)
        ranks.sum_in_place([*self._squares.values(), *totals])
        layers = {}
        for name, layer in self._layers.items():
            with torch.autocast(layer.weight.device.type, enabled=False):
                outputs, inputs = (side.factor() for side in self._sides.pop(name))
            if trace := inputs.trace():
                factors = outputs.scaled(1 / count), inputs.scaled(1 / trace)
                layers[name] = LayerFisher(*factors, name in heads)
        diagonal = {n: s.div_(count) for n, s in self._squares.items() if n in reached}
        variances = [v for part in ranks.gather(self._logit_variances) for v in part]
        return Estimate(layers, diagonal, sum(variances) / count if variances else None)


def _zeros(like: Tensor, shape: Any) -> Tensor:
    dtype = torch.promote_types(real_view(like).dtype, torch.float32)
    return like.new_zeros(shape, dtype=dtype)
