"""The solved head for any training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._base.outputs import OutputForm
from .._stored.pickles import public
from .._stored.states import State
from ..heads.backbone import backbone_tensors
from ..heads.solver import HeadSolver, SolverHolder
from .datasets import OrderedSamples, as_loader, classes_of, refuse_shards
from .memories import Pool


@public
class SolvedHead(SolverHolder):
    """A head that is solved after each task, for any training loop.

    It does what :class:`SolvedHeadPlugin` does. Under DDP, all ranks give it the whole
    dataset.

    :param model: the model that the loop trains.
    :param layer_name: the head. By default it is the model's last linear layer.

    Example::

        model = SimpleMLP(input_size=64)
        head, rwalk = SolvedHead(model), RWalk(model, fisher="kronecker")
        for task in benchmark.train_stream:
            optimizer = torch.optim.Adam(model.parameters())
            with head.task(task.dataset), rwalk.task(optimizer, task.dataset):
                for x, y, _ in torch.utils.data.DataLoader(task.dataset, 32):
                    optimizer.zero_grad()
                    logits = head.adjust(model(x))
                    torch.nn.functional.cross_entropy(logits, y).backward()
                    optimizer.step()
        assert AccuracyMatrix().evaluate(model, [test])[0] > 0.85
    """

    _prepare: Callable[[], None] | None = None  # while a block runs
    _form: OutputForm | None = None  # of the model's outputs

    def __init__(self, model: nn.Module, layer_name: str | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be a torch.nn.Module, got {model!r}")
        self.model, self._solver = model, HeadSolver(layer_name)
        self._solver.head_of(model)

    @contextmanager
    def task(self, data: Any) -> Iterator[None]:
        """Train in the block, and have the solved weights in the head after it.

        Inside the block, the model predicts among the task's own classes. An exception
        leaves the task open, and the next block goes on with it.

        :param data: the task's dataset or ``DataLoader``, or what a memory's ``join``
            made of it. The exemplars then help to fit the drift.
        """
        if self._prepare is not None:
            raise ValueError("a task is already running: blocks cannot be nested")
        model, solver, loader = self.model, self._solver, as_loader(data)
        whole: Any = data.dataset if isinstance(data, DataLoader) else data
        parts: list[Any] = [loader.dataset]
        if isinstance(whole, Pool):
            parts = [whole.datasets[0], whole.exemplars]
        refuse_shards([len(whole)])
        samples, *exemplars = (
            self._samples(part, loader) for part in parts if len(part)
        )
        solver.begin_task(samples)
        # Nothing has to train above a frozen backbone, so its labels may stay unread.
        prepare = cache(lambda: solver.train_on(model, set(classes_of(loader.dataset))))
        backbone = backbone_tensors(model, solver.head_of(model)).values()
        if any(tensor.requires_grad for tensor in backbone):
            prepare()
        self._prepare, self._form = prepare, None
        try:
            yield
        finally:
            self._prepare = None
        solver.end_task(samples, exemplars)

    def _samples(self, dataset: Any, like: DataLoader) -> OrderedSamples:
        loader = DataLoader(dataset, like.batch_size, collate_fn=like.collate_fn)
        outputs = range(self._solver.head_of(self.model).out_features)
        return OrderedSamples(self.model, loader, range(len(dataset)), outputs)

    def adjust(self, logits: Tensor) -> Tensor:
        """Give the outputs for the training loss, with the task's classes alone."""
        if self._prepare is None:
            raise ValueError("adjust belongs inside `with head.task(data)`")
        self._prepare()
        self._form = self._form or OutputForm.of(logits)
        return self._form.shifted(logits, self._solver.offsets(logits))

    def _helpers_as_data(self) -> State:
        return {**super()._helpers_as_data(), "_prepare": None, "_form": None}
