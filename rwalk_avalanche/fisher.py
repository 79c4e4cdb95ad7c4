"""The diagonal of the Fisher from per-sample gradients, vectorised with torch.func."""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, Iterator, Mapping

import torch
from avalanche.distributed import DistributedHelper
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from .experiences import is_part_of_task, whole_task
from .inference import batch_size, batches, evaluating, labels, predict
from .parameters import as_real, is_multi_task, plain_name
from .shaping import logit_offset

_MAX_ELEMENTS = 2**24  # of per-sample gradients at one time, unless one sample has more


def per_sample_fisher(
    strategy: Any, exact: bool, samples: int, seed: int
) -> dict[str, Tensor]:
    """Mean of (∇ log p(y | x))² over random samples of the current training data.

    p is the softmax that the loss trains, in eval mode. Batches whose result is not
    finite are left out, and the result is empty if no batch remains.

    :param exact: take the expectation over y ~ p, in place of the true label.
    """
    online = is_part_of_task(strategy.experience)
    data = whole_task(strategy.experience).dataset if online else None
    data = strategy.adapted_dataset if data is None else data
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
    share = order[:samples][DistributedHelper.rank :: DistributedHelper.world_size]
    # cuDNN's recurrent layers have no backward pass in eval mode.
    with evaluating(strategy) as model, torch.backends.cudnn.flags(enabled=False):
        params = {n: p for n, p in model.named_parameters() if p.requires_grad}
        sums = _zeros(params)
        count = torch.zeros((), device=next(model.parameters()).device)
        for indices in batches(
            strategy, data.subset(share.tolist()), batch_size(strategy)
        ):
            squares = _batch_squares(strategy, params, exact)
            if torch.stack([s.sum() for s in squares.values()]).isfinite().all():
                torch._foreach_add_(list(sums.values()), list(squares.values()))
                count += len(indices)
    if DistributedHelper.is_distributed:
        for tensor in (count, *sums.values()):
            torch.distributed.all_reduce(tensor)
    return {plain_name(n): s.div_(count) for n, s in sums.items()} if count else {}


def _zeros(params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: p.new_zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
        for name, p in as_real(params).items()
    }


def _batch_squares(
    strategy: Any, params: Mapping[str, Tensor], exact: bool
) -> dict[str, Tensor]:
    """Σ over the batch's samples and over classes c of w·(∇ log p(c | x))²."""
    batch, y = strategy.mbatch, labels(strategy)
    with torch.no_grad():
        logits = predict(strategy)
        if logits.ndim != 2 or y.ndim != 1 or y.is_floating_point():
            raise ValueError(
                f"a per-sample Fisher needs logits of shape (batch, classes) and "
                f"integer labels, got {tuple(logits.shape)} and {y.dtype} labels: "
                f'use fisher="online"'
            )
        offset = logit_offset(strategy, logits, y)
        task = None
        if is_multi_task(strategy.model):  # as an int, the label skips the padding
            task = int(strategy.mb_task_id[0])
            strategy.mbatch = [*batch[:-1], task]
            logits = predict(strategy)
            offset = offset[:, : logits.shape[1]]
        p = (logits + offset).softmax(1)
    # ∇ log p(c | x) is the logits' gradient along onehot(c) − p. Scaled by √w, its
    # square needs no weight.
    classes = torch.arange(p.shape[1], device=p.device)
    directions: Iterator[Tensor]
    if exact:
        possible = p.ne(0).any(0).nonzero().flatten().tolist()
        directions = (
            p[:, c, None].sqrt() * ((classes == c).float() - p) for c in possible
        )
    else:
        directions = iter([(classes == y[:, None]).float() - p])
    forward = _OneSample(strategy, task)
    looped = any(
        isinstance(m, nn.RNNBase) or getattr(m, "sparse", False) is True
        for m in strategy.model.modules()
    )  # torch.func cannot vectorise these
    add = (_looped if looped else _vectorised)(forward, params, batch)
    squares = _zeros(params)
    for direction in directions:
        add(direction, squares)
    return squares


class _OneSample(nn.Module):
    """The strategy's forward pass as a module, from one sample to its logits."""

    def __init__(self, strategy: Any, task: int | None) -> None:
        super().__init__()
        self.model, self.strategy, self.task = strategy.model, strategy, task

    def forward(self, sample: Any) -> Tensor:
        batch = tree_map(lambda part: part[None], sample)
        self.strategy.mbatch = batch if self.task is None else [*batch[:-1], self.task]
        return predict(self.strategy)[0]


def _take(batch: Any, index: Any) -> Any:
    return tree_map(lambda part: part[index], batch)


def _looped(
    forward: _OneSample, params: Mapping[str, Tensor], batch: Any
) -> Callable[[Tensor, dict[str, Tensor]], None]:
    def add(directions: Tensor, squares: dict[str, Tensor]) -> None:
        for i, direction in enumerate(directions):
            with torch.enable_grad():
                value = (forward(_take(batch, i)) * direction).sum()
            grads = torch.autograd.grad(value, [*params.values()], allow_unused=True)
            used = {n: g.to_dense() for n, g in zip(params, grads) if g is not None}
            for name, g in as_real(used).items():
                squares[name].addcmul_(g, g)

    return add


def _vectorised(
    forward: _OneSample, params: Mapping[str, Tensor], batch: Any
) -> Callable[[Tensor, dict[str, Tensor]], None]:
    """A linear layer's per-sample gradient is δ·aᵀ, whose squares sum to (δ²)ᵀ·a².

    Those weights are factored, and only the other gradients are materialised.
    """
    with torch.enable_grad(), _Survey(params) as survey:
        forward(_take(batch, 0))
    probes = {n: z for n, z in survey.linear.items() if survey.uses[n] == 1}
    whole = {n: params[n].detach() for n in survey.uses if n not in probes}
    factored = {id(params[name]): name for name in probes}
    size = max(1, _MAX_ELEMENTS // max(1, sum(p.numel() for p in whole.values())))

    def along(whole: Any, probes: Any, sample: Any, direction: Tensor) -> Any:
        with _Probe(factored, probes) as probe:
            values = {f"model.{name}": p for name, p in whole.items()}
            logits = functional_call(forward, values, (sample,))
        return (logits * direction).sum(), probe.inputs

    gradients = vmap(grad(along, (0, 1), has_aux=True), in_dims=(None, None, 0, 0))

    @torch.no_grad()
    def add(directions: Tensor, squares: dict[str, Tensor]) -> None:
        for start in range(0, len(directions), size):
            rows = slice(start, start + size)
            (grads, deltas), inputs = gradients(
                whole, probes, _take(batch, rows), directions[rows]
            )
            for name, g in as_real(grads).items():
                squares[name] += g.to(squares[name].dtype).square().sum(0)
            for name in probes:
                delta, a = (
                    t[name].flatten(1).to(squares[name].dtype) for t in (deltas, inputs)
                )
                squares[name].addmm_(delta.square().T, a.square())

    return add


class _Survey(TorchFunctionMode):
    """Counts the uses of each parameter, and notes weights applied to a single row."""

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(p): name for name, p in params.items()}
        self.uses: Counter[str] = Counter()
        self.linear: dict[str, Tensor] = {}  # zeros in the shape of the output

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(getattr(r, "requires_grad", False) for r in tree_leaves(result)):
            ids = map(id, tree_leaves((args, kwargs)))
            self.uses.update(self._names[i] for i in ids if i in self._names)
        if func is F.linear and len(args) > 1 and id(args[1]) in self._names:
            row, weight = args[:2]
            real_matrix = weight.ndim == 2 and not weight.is_complex()
            if real_matrix and row.numel() == weight.shape[1]:
                self.linear[self._names[id(weight)]] = torch.zeros_like(result)
        return result


class _Probe(TorchFunctionMode):
    """Notes a, and adds a zero whose gradient is δ, at each factored layer."""

    def __init__(self, names: Mapping[int, str], zeros: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names, self._zeros = names, zeros
        self.inputs: dict[str, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.linear and len(args) > 1 and id(args[1]) in self._names:
            name = self._names[id(args[1])]
            self.inputs[name] = args[0].detach()
            return result + self._zeros[name]
        return result
