"""Squared per-sample gradients of a whole batch at once, with ``torch.vmap``.

A linear layer's per-sample gradient is δ·aᵀ, whose squares sum to (δ²)ᵀ·a². Weights
that are used in that way alone are factored, and only the other per-sample gradients
are ever stored.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from .parameters import as_real, plain_name

_MAX_ELEMENTS = 2**24  # of per-sample gradients at one time, unless one sample has more


def graph_edges(value: Tensor) -> Iterator[Any]:
    """Each node of the graph behind ``value``, once for each edge that leads to it."""
    visited, waiting = set(), [value.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None:
            yield node
            if node not in visited:
                visited.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]


def vectorised_squares(
    model: nn.Module, terms_of: Callable[[Any], Tensor], batch: Any
) -> dict[str, Tensor]:
    """By parameter name, the sum of (∇ term)² over the batch's samples and terms."""
    parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
    names = {id(parameter): name for name, parameter in parameters.items()}
    leaves, structure = tree_flatten(batch)
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    module = _OneSample(model, terms_of, leaves, structure)

    with _LinearLayers(names) as survey:
        terms = module({i: tensor[0] for i, tensor in tensors.items()})
    # The graph shows every use of a weight, even in TorchScript or a custom Function.
    ends = (id(getattr(node, "variable", None)) for node in graph_edges(terms))
    uses = Counter(names[end] for end in ends if end in names)
    factored = {n: output for n, output in survey.outputs.items() if uses[n] == 1}
    whole = {name: parameters[name] for name in uses if name not in factored}

    def run(weights: Any, zeros: Any, sample: Any) -> Any:
        with _LinearLayers(names, zeros) as layers:
            replaced = {f"model.{name}": weight for name, weight in weights.items()}
            return functional_call(module, replaced, (sample,)), layers.inputs

    squares: dict[str, Any] = dict.fromkeys(uses, 0)
    size = max(1, _MAX_ELEMENTS // max(1, sum(p.numel() for p in whole.values())))
    for parts in zip(*(tensor.split(size) for tensor in tensors.values())):
        count = len(parts[0])
        weights = {n: _copy_for_each(p, count) for n, p in whole.items()}
        zeros = {
            n: _copy_for_each(torch.zeros_like(z), count) for n, z in factored.items()
        }
        terms, inputs = vmap(run)(weights, zeros, dict(zip(tensors, parts)))
        varied = {**weights, **zeros}
        input_squares = {name: _square(inputs[name].flatten(1)) for name in zeros}
        output_squares: dict[str, Any] = dict.fromkeys(zeros, 0)
        for column in terms.T if terms.shape[1] == 1 else terms.T[terms.ne(0).any(0)]:
            gradients = torch.autograd.grad(
                column.sum(), list(varied.values()), retain_graph=True
            )
            for name, gradient in as_real(dict(zip(varied, gradients))).items():
                if name in zeros:
                    output_squares[name] += _square(gradient.flatten(1))
                else:
                    squares[name] += _square(gradient).sum(0)
        for name in zeros:
            squares[name] += output_squares[name].T @ input_squares[name]
    return {plain_name(name): square for name, square in squares.items()}


def _copy_for_each(tensor: Tensor, samples: int) -> Tensor:
    return tensor.detach().expand(samples, *tensor.shape).requires_grad_()


def _square(values: Tensor) -> Tensor:
    return values.detach().to(torch.promote_types(values.dtype, torch.float32)).square()


class _OneSample(nn.Module):
    """From the tensors of one sample, by their places in a batch, to its terms."""

    def __init__(
        self, model: nn.Module, terms_of: Any, leaves: list[Any], structure: Any
    ) -> None:
        super().__init__()
        self.model, self.terms_of = model, terms_of
        self.leaves, self.structure = leaves, structure

    def forward(self, sample: Mapping[int, Tensor]) -> Tensor:
        leaves = list(self.leaves)
        for place, tensor in sample.items():
            leaves[place] = tensor[None]
        return self.terms_of(tree_unflatten(leaves, self.structure))


class _LinearLayers(TorchFunctionMode):
    """Watches the weights that are applied to a single row.

    At those named in ``zeros``, it notes the input a, and adds to the output a zero
    whose gradient is δ.
    """

    def __init__(
        self, names: Mapping[int, str], zeros: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        self._names, self._zeros = names, zeros or {}
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not F.linear or len(args) < 2 or id(args[1]) not in self._names:
            return result
        (row, weight), name = args[:2], self._names[id(args[1])]
        is_real_matrix = weight.ndim == 2 and not weight.is_complex()
        if (
            is_real_matrix
            and row.numel() == weight.shape[1]
            and torch.is_grad_enabled()
        ):
            self.outputs[name] = result
            if name in self._zeros:
                self.inputs[name] = row.detach()
                return result + self._zeros[name]
        return result
