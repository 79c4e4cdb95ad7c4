"""The diagonal of the Fisher, from the gradients of single samples.

A plain loop over the samples defines the result. ``vectorised_fisher`` stands in for
it only after it has given the loop's values on this model.
"""

from __future__ import annotations

from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from .no_trace import evaluation_mode
from .parameters import as_real, tracked
from .vectorised_fisher import graph_edges, vectorised_squares

Squares = Mapping[str, Tensor]  # by name, of the parameters that have a gradient


def per_sample_fisher(
    model: nn.Module,
    load: Callable[[Sequence[int]], Any],
    forward: Callable[[Any], Any],
    terms: Callable[[Any, Any], Tensor],
    chunks: Sequence[Sequence[int]],
    *,
    stackable: bool,
    distributed: bool,
) -> dict[str, Tensor]:
    """The mean over samples of Σ (∇ term)², in eval mode.

    Samples whose gradient is not finite are left out, and so are the parameters that
    no sample reaches.

    :param load: gives the batch of the samples with these indices.
    :param forward: gives the model's output for a batch.
    :param terms: from a batch of one sample and its output, gives a vector of terms.
    :param chunks: the indices of the samples, in groups that fit in one batch.
    :param stackable: whether a batch is its samples side by side, without padding.
    :param distributed: whether to take the mean over the samples of all ranks.
    """
    parameters = tracked(model)
    totals = {
        name: p.new_zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
        for name, p in as_real(parameters).items()
    }
    reached: set[str] = set()
    count = 0

    def terms_of(batch: Any) -> Tensor:
        return terms(batch, forward(batch))

    def looped(index: int) -> Squares:
        return _squares_of_one_sample(terms_of(load([index] * copies)), parameters)

    def vectorised(indices: Sequence[int]) -> Squares | None:
        # torch.func refuses many models, each with an error of its own.
        with suppress(Exception), evaluation_mode(model) as bare:
            return vectorised_squares(bare, terms_of, load(indices))
        return None

    with evaluation_mode(model), _without_cudnn(model), torch.enable_grad():
        first = [index for chunk in chunks[:1] for index in chunk[:2]]
        copies = 2 if first and _loses_batch_axis(load, forward, first[0]) else 1
        quick = stackable and copies == 1 and len(first) == 2
        quick = quick and _same_sum(vectorised(first), [looped(i) for i in first])
        for chunk in chunks:
            whole = vectorised(chunk) if quick else None
            if whole is not None and _is_finite(whole):
                parts: Any = [(whole, len(chunk))]
            else:
                parts = ((one, 1) for one in map(looped, chunk) if _is_finite(one))
            for squares, samples in parts:
                for name, square in squares.items():
                    totals[name] += square
                reached.update(squares)
                count += samples
    if distributed:
        by_rank: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(by_rank, (count, reached))
        count = sum(samples for samples, _ in by_rank)
        reached.update(*(names for _, names in by_rank))
        for total in totals.values():
            torch.distributed.all_reduce(total)
    return {n: total.div_(count) for n, total in totals.items() if n in reached}


def _squares_of_one_sample(terms: Tensor, parameters: Mapping[str, Tensor]) -> Squares:
    squares: dict[str, Tensor] = {}
    if not terms.requires_grad:
        return squares
    nodes = (type(node).__name__ for node in graph_edges(terms))
    gradients_of: Any = torch.autograd.grad
    if "CheckpointFunctionBackward" in nodes:
        gradients_of = _gradients_by_backward
    for term in terms if len(terms) == 1 else terms[terms != 0]:
        gradients = gradients_of(
            term, list(parameters.values()), retain_graph=True, allow_unused=True
        )
        used = {n: g.to_dense() for n, g in zip(parameters, gradients) if g is not None}
        for name, g in as_real(used).items():
            square = g.to(torch.promote_types(g.dtype, torch.float32)).square()
            squares[name] = square.add_(squares[name]) if name in squares else square
    return squares


def _gradients_by_backward(
    term: Tensor, parameters: list[Tensor], **_: bool
) -> list[Tensor | None]:
    """``autograd.grad`` cannot see the weights inside a reentrant checkpoint."""
    before = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        term.backward(retain_graph=True)
        return [parameter.grad for parameter in parameters]
    finally:
        for parameter, gradient in zip(parameters, before):
            parameter.grad = gradient


@torch.no_grad()
def _loses_batch_axis(load: Any, forward: Any, index: int) -> bool:
    """Whether a lone sample goes wrong, as under ``squeeze()``, and must be doubled."""
    pair = forward(load([index, index]))
    try:
        alone = forward(load([index]))
    except (RuntimeError, IndexError, ValueError):
        return True
    if not isinstance(pair, Tensor) or not pair.ndim:
        return False
    return alone.shape != (len(pair) // 2, *pair.shape[1:])


def _is_finite(squares: Squares) -> bool:
    return bool(torch.as_tensor(sum(s.sum() for s in squares.values())).isfinite())


def _same_sum(total: Squares | None, parts: Sequence[Squares]) -> bool:
    if not total or any(part.keys() != total.keys() for part in parts):
        return False
    expected = {name: sum(part[name] for part in parts) for name in total}
    noise = 1e-9 * max(values.max() for values in total.values())
    return all(
        (values - expected[name]).abs().max() <= 1e-3 * values.max() + noise
        for name, values in total.items()
    )


@contextmanager
def _without_cudnn(model: nn.Module) -> Iterator[None]:
    """cuDNN's recurrent layers have no backward pass in eval mode."""
    before = torch.backends.cudnn.enabled
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
