"""Squared per-sample gradients of a whole batch at once, with ``torch.vmap``.

It takes a model and a loss that use only the operations in ``_OPERATIONS``, outside
TorchScript, custom autograd functions and gradient checkpointing. None of those lets
the code branch on a value, so one sample shows what all samples of its shape will do.

A linear layer's per-sample gradient is δ·aᵀ, whose squares sum to (δ²)ᵀ·a². Weights
that are used in that way alone are factored, and only the other per-sample gradients
are ever stored.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, disable_saved_tensors_hooks
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from .._base.parameters import as_real, in_single_or_more
from .._base.types import Batch

ByName = Mapping[str, Tensor]

_MAX_ELEMENTS = 2**24  # of per-sample gradients at one time, unless one sample has more
_CHECKPOINTING = "gradient checkpointing is not vectorised"
_LISTED = """
    linear conv1d conv2d conv3d matmul batch_norm layer_norm group_norm dropout
    dropout2d max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool2d relu
    relu6 leaky_relu elu gelu silu tanh sigmoid softmax log_softmax add sub rsub mul
    div neg exp sqrt square clamp nan_to_num sum mean eq ne ge and where masked_fill
    gather getitem setitem cat stack detach float long view reshape flatten unflatten
    squeeze unsqueeze permute transpose contiguous shape size dim ndim len device
    dtype is_cpu is_floating_point
"""
_OPERATIONS = frozenset(_LISTED.split())


def graph_edges(value: Tensor) -> Iterator[Node]:
    """Give each node of the graph behind ``value``, once for each edge to it."""
    visited, waiting = set(), [value.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None:
            yield node
            if node not in visited:
                visited.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]


def vectorised_squares(
    model: nn.Module,
    parameters: ByName,
    terms_of: Callable[[Batch], Tensor],
    batch: Batch,
) -> dict[str, Tensor] | None:
    """Sum (∇ term)² over the batch's samples and terms, by parameter name.

    It is None for a model or a batch that is outside this module's limits.
    """
    leaves, structure = tree_flatten(batch)
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in model.modules())
    if is_scripted or not all(isinstance(leaf, (Tensor, int)) for leaf in leaves):
        return None
    names = {id(parameter): name for name, parameter in parameters.items()}

    def terms_of_sample(sample: Mapping[int, Tensor]) -> Tensor:
        parts = [
            sample[i][None] if i in sample else leaf for i, leaf in enumerate(leaves)
        ]
        return terms_of(tree_unflatten(parts, structure))

    first = {place: tensor[0].clone() for place, tensor in tensors.items()}
    survey = _Survey(names, [*parameters.values(), *first.values()])
    try:
        with disable_saved_tensors_hooks(_CHECKPOINTING), survey:
            terms = terms_of_sample(first)
    except RuntimeError as error:
        if _CHECKPOINTING not in str(error):
            raise
        return None
    nodes = list(graph_edges(terms))
    ends = (id(getattr(node, "variable", None)) for node in nodes)
    uses = Counter(names[end] for end in ends if end in names)
    has_custom_function = any(isinstance(node, BackwardCFunction) for node in nodes)
    if not survey.is_listed or has_custom_function or not uses:
        return None
    factored = {n: output for n, output in survey.outputs.items() if uses[n] == 1}
    whole = {name: parameters[name] for name in uses if name not in factored}

    def run(
        weights: ByName, zeros: ByName, sample: Mapping[int, Tensor]
    ) -> tuple[Tensor, ByName]:
        with _OwnWeights(names, weights, zeros) as layers:
            return terms_of_sample(sample), layers.inputs

    squares: dict[str, Any] = dict.fromkeys(uses, 0)
    size = max(1, _MAX_ELEMENTS // max(1, sum(p.numel() for p in whole.values())))
    for parts in zip(*(tensor.split(size) for tensor in tensors.values())):
        count = len(parts[0])
        weights = {n: _copy_for_each(p, count) for n, p in whole.items()}
        zeros = {
            n: _copy_for_each(torch.zeros_like(z), count) for n, z in factored.items()
        }
        sample = dict(zip(tensors, parts))
        terms, inputs = torch.vmap(run, randomness="same")(weights, zeros, sample)
        varied = {**weights, **zeros}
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
        for name, of_output in output_squares.items():
            if isinstance(of_output, Tensor):
                squares[name] += of_output.T @ _square(inputs[name].flatten(1))
    return squares if all(isinstance(s, Tensor) for s in squares.values()) else None


def _copy_for_each(tensor: Tensor, samples: int) -> Tensor:
    return tensor.detach().expand(samples, *tensor.shape).requires_grad_()


def _square(values: Tensor) -> Tensor:
    return in_single_or_more(values.detach()).square()


def _applied_to_one_row(
    func: object, args: Sequence[Tensor], names: Mapping[int, str]
) -> str | None:
    """Name the weight, if this call is a linear layer on a single row."""
    if func is not F.linear or len(args) < 2 or not torch.is_grad_enabled():
        return None
    row, weight = args[:2]
    is_real_matrix = weight.ndim == 2 and not weight.is_complex()
    is_one_row = is_real_matrix and row.numel() == weight.shape[1]
    return names.get(id(weight)) if is_one_row else None


class _Survey(TorchFunctionMode):
    """Finds whether all that is done to a sample and to the weights is listed."""

    def __init__(self, names: Mapping[int, str], varying: list[Tensor]) -> None:
        super().__init__()
        self._names = names
        self._varying = {id(tensor): tensor for tensor in varying}  # with the sample
        self.is_listed = True
        self.outputs: dict[str, Tensor] = {}  # of the linear layers on a single row

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if any(id(tensor) in self._varying for tensor in tensors):
            self.is_listed &= self._is_listed(func, args, kwargs, tensors)
            self._varying.update({id(part): part for part in tree_leaves(result)})
        if any(t.requires_grad and id(t) not in self._varying for t in tensors):
            self.is_listed = False  # it was made where this mode cannot see
        if name := _applied_to_one_row(func, args, self._names):
            self.outputs[name] = result
        return result

    def _is_listed(
        self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> bool:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        is_in_place = name == "__setitem__" or (name[-1] == "_" and name[-2] != "_")
        if is_in_place and id(args[0]) not in self._varying:
            return False
        masks = [t for t in tensors if t.dtype is torch.bool and id(t) in self._varying]
        if name in ("__getitem__", "__setitem__") and masks:
            return False
        if name == "where" and len(args) + len(kwargs) == 1:  # it gives indices
            return False
        has_other_use = {"out", "memory_format"} & {*kwargs} or kwargs.get("training")
        return name.strip("_") in _OPERATIONS and not has_other_use


class _OwnWeights(TorchFunctionMode):
    """Gives one sample its own copy of each of ``weights``, wherever that is used.

    At the layers named in ``zeros``, it notes the input a, and adds to the output a
    zero whose gradient is δ.
    """

    def __init__(
        self,
        names: Mapping[int, str],
        weights: ByName,
        zeros: ByName,
    ) -> None:
        super().__init__()
        self._names, self._zeros = names, zeros
        self._copies = {
            key: weights[name] for key, name in names.items() if name in weights
        }
        self.inputs: dict[str, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = _applied_to_one_row(func, args, self._names)
        args, kwargs = tree_map(
            lambda a: self._copies.get(id(a), a), (args, kwargs or {})
        )
        if func is Tensor.view:  # vmap may have laid the samples out in another way
            func = Tensor.reshape
        result = func(*args, **kwargs)
        if name is None or name not in self._zeros:
            return result
        self.inputs[name] = args[0].detach()
        return result + self._zeros[name]
