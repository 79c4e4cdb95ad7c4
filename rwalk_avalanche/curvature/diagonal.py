"""The diagonal of the Fisher, from the gradients of single samples.

A plain loop over the samples defines the result. ``vectorised`` takes its place for the
operations that it lists.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._base import ranks
from .._base.no_trace import own_randomness
from .._base.parameters import as_real, in_single_or_more, named_modules, tracked
from .._base.samples import Samples
from .._base.types import Batch
from .likelihood import batch_loss, empirical_terms, exact_terms, is_softmax_loss
from .vectorised import graph_edges, vectorised_squares


def diagonal_fisher(samples: Samples, *, exact: bool) -> dict[str, Tensor]:
    """Compute the mean over the samples of all ranks of Σ (∇ term)², in eval mode.

    Samples whose gradient is not finite are left out, and so are the parameters that
    no sample reaches.

    :param exact: take the expectation over y ~ p(y | x), in place of the true target.
    :raises ValueError: if single samples have no loss that the weights affect.
    """
    refuse_batch_statistics(samples.model)
    parameters = tracked(samples.model)
    totals = {
        name: p.new_zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
        for name, p in as_real(parameters).items()
    }
    reached: set[str] = set()
    count, copies, is_softmax = 0, 1, True
    terms = partial(exact_terms if exact else empirical_terms, samples)
    with samples.running() as model, without_cudnn(model), torch.enable_grad():
        if samples.chunks:  # a rank's share may be empty
            copies, is_softmax = examine_loss(samples, samples.chunks[0][0])
        for squares, size in _sums_of_squares(samples, parameters, terms, copies):
            for name, square in squares.items():
                totals[name].add_(square, alpha=1 / copies if exact else 1)
            reached.update(squares)
            count += size
    by_rank = ranks.gather((count, reached))
    count = sum(size for size, _ in by_rank)
    reached.update(*(names for _, names in by_rank))
    ranks.sum_in_place(totals.values())
    fisher = {name: totals[name].div_(count) for name in totals if name in reached}
    # A softmax over a single class is right to have no gradient.
    if not count or not (is_softmax or any(values.any() for values in fisher.values())):
        raise ValueError(
            "the per-sample Fisher would be zero: in eval mode, the loss of a single "
            "sample has no finite gradient"
        )
    return fisher


def refuse_batch_statistics(model: nn.Module) -> None:
    """Raise for a model whose output for one sample depends on the rest of a batch."""
    for name, layer in named_modules(model).items():
        if isinstance(layer, _BatchNorm) and layer.running_mean is None:
            raise ValueError(
                f"a per-sample Fisher needs running statistics, and the BatchNorm "
                f"{name!r} has none: one sample has no batch statistics"
            )


@torch.no_grad()
def examine_loss(samples: Samples, index: int) -> tuple[int, bool]:
    """Find the copies of a sample that a batch needs, and if the loss is a softmax's.

    A model that calls ``squeeze()`` loses the batch axis of a lone sample. A mean or a
    sum over samples has a known value on two copies, so another value is refused.
    """
    try:
        pair = samples.predict(samples.load([index] * 2))
    except AssertionError as error:  # as a nearest-mean rule without means does
        raise ValueError(
            f"a per-sample Fisher runs the model in eval mode, where it fails: {error}"
        ) from error
    try:
        alone = samples.predict(samples.load([index]))
    except (RuntimeError, IndexError, ValueError):
        return 2, is_softmax_loss(pair)
    logits = pair.logits
    has_rows = isinstance(logits, Tensor) and logits.ndim
    if has_rows and alone.logits.shape != (len(logits) // 2, *logits.shape[1:]):
        return 2, is_softmax_loss(pair)
    if not is_softmax_loss(pair):
        once, again, twice = (
            _loss_of_copies(samples, index, copies) for copies in (1, 1, 2)
        )
        is_separate = any(twice.isclose(n * once, 0.02, 1e-4) for n in (1, 2))
        if once == again and not is_separate:  # a random loss cannot be examined
            raise ValueError(
                f"a per-sample Fisher needs a loss for each sample, and this one "
                f"couples the samples of a batch, as in-batch negatives do: it is "
                f"{once:.3g} for a sample, and {twice:.3g} for two copies of it"
            )
    return 1, is_softmax_loss(pair)


def _loss_of_copies(samples: Samples, index: int, copies: int) -> Tensor:
    """Compute the loss, with any random transform of the sample the same each time."""
    with own_randomness(seed=0):
        batch = samples.load([index] * copies)
    return batch_loss(samples, samples.predict(batch))


def _sums_of_squares(
    samples: Samples,
    parameters: Mapping[str, Tensor],
    terms_of: Callable[[Batch], Tensor],
    copies: int,
) -> Iterator[tuple[Mapping[str, Tensor], int]]:
    """Give finite sums of squared gradients, each with its number of samples."""

    def one_by_one(indices: list[int]) -> Iterator[tuple[Mapping[str, Tensor], int]]:
        for index in indices:
            terms = terms_of(samples.load([index] * copies))
            if _is_finite(squares := _squares_of_one_sample(terms, parameters)):
                yield squares, 1

    can_vectorise = samples.is_stacked and copies == 1
    for chunk in samples.chunks:
        if not can_vectorise:
            yield from one_by_one(chunk)
            continue
        for indices, batch in samples.batches(chunk):
            squares = vectorised_squares(samples.model, parameters, terms_of, batch)
            can_vectorise = squares is not None
            if squares is not None and _is_finite(squares):
                yield squares, len(indices)
            else:
                yield from one_by_one(indices)


def _squares_of_one_sample(
    terms: Tensor, parameters: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    squares: dict[str, Tensor] = {}
    for term in terms if len(terms) == 1 else terms[terms != 0]:
        for name, g in gradients_of(term, parameters, retain_graph=True).items():
            square = in_single_or_more(g).square()
            squares[name] = square.add_(squares[name]) if name in squares else square
    return squares


def _is_finite(squares: Mapping[str, Tensor]) -> bool:
    return bool(torch.as_tensor(sum(s.sum() for s in squares.values())).isfinite())


def gradients_of(
    term: Tensor, parameters: Mapping[str, Tensor], *, retain_graph: bool
) -> dict[str, Tensor]:
    """Compute dense, real gradients where ``term`` has any. ``.grad`` stays."""
    if not term.requires_grad:
        return {}
    weights = list(parameters.values())
    gradients: Sequence[Tensor | None]
    if any(type(n).__name__ == "CheckpointFunctionBackward" for n in graph_edges(term)):
        gradients = _gradients_by_backward(term, weights)
    else:
        gradients = torch.autograd.grad(
            term, weights, retain_graph=retain_graph, allow_unused=True
        )
    return as_real(
        {n: g.to_dense() for n, g in zip(parameters, gradients) if g is not None}
    )


def _gradients_by_backward(
    term: Tensor, parameters: list[Tensor]
) -> list[Tensor | None]:
    """Reach the weights inside a reentrant checkpoint, as ``autograd.grad`` cannot."""
    before = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        term.backward(retain_graph=True)
        return [parameter.grad for parameter in parameters]
    finally:
        for parameter, gradient in zip(parameters, before):
            parameter.grad = gradient


@contextmanager
def without_cudnn(model: nn.Module) -> Iterator[None]:
    """Turn cuDNN off for recurrent layers, which have no backward in eval mode."""
    before = torch.backends.cudnn.enabled
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
