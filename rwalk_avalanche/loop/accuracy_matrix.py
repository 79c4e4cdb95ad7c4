"""Evaluating after each task of any training loop, and the paper's measures."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Subset

from .._base import ranks
from .._base.checks import Setting, check_choice
from .._base.labels import NoClassesError
from .._base.no_trace import evaluation_mode
from .._base.types import Output, Targets
from .._stored.pickles import Attributes, VersionedPickle, public
from .._stored.states import State, format_header, upgraded
from ..metrics import measures
from ..metrics.counting import Tally
from ..metrics.measures import Score, Scored, Scores
from .datasets import OrderedSamples, as_loader, check_outputs, classes_of


@public
class AccuracyMatrix(VersionedPickle, Scored, Sequence):
    """The accuracy on each task after each task, for any training loop.

    It is a sequence of rows, which the measures, the plots and :func:`save_result`
    take. ``print`` shows A, F and, with a reference, I. Under DDP, all ranks call
    :meth:`evaluate`, and get the same numbers.

    :param score: takes the place of accuracy. It is a function of the model, in eval
        mode and without gradients, and of one test set. Tables show its ``__name__``.
    :param lower_is_better: as for a loss. F and I are above 0 for worse, either way.
    :param head: ``"single"`` predicts among the classes of the tasks so far,
        ``"multi"`` among the task's own, and None among all of the model's outputs.
    :param reference: a*_1, a*_2, ... for intransigence, with None for unknown ones.

    Example::

        model, scores = SimpleMLP(input_size=64), AccuracyMatrix(head="single")
        tests = [experience.dataset for experience in benchmark.test_stream]
        for k in range(1, 6):
            ...  # train on task k
            scores.evaluate(model, tests[:k])
        print(scores, scores.matrix()[-1], forgetting(scores))
    """

    _pickle_kind = "accuracy matrix"
    head = Setting(check_choice, (None, "single", "multi"))

    def __init__(
        self,
        score: Callable[[nn.Module, Any], Any] | None = None,
        *,
        lower_is_better: bool = False,
        head: str | None = None,
        reference: Sequence[float | None] | None = None,
    ) -> None:
        self.head = head
        if score is None and lower_is_better:
            raise ValueError("lower_is_better needs a score: accuracy is better higher")
        if score is not None and (head is not None or not callable(score)):
            raise ValueError(
                "score must be a function of a model and data, without a head"
            )
        self._function = score
        if score is not None:
            name = getattr(score, "__name__", "")
            self.score = Score(
                name if name.isidentifier() else "score", lower_is_better
            )
        if reference is not None:
            self.reference = [a if a is None else float(a) for a in reference]
        self._rows: list[list[float]] = []

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self.matrix()[index]

    def matrix(self) -> list[list[float]]:
        """Give the rows. Row k holds the scores on tasks 1 to k after task k."""
        return Scores(map(list, self._rows), self.score, self.head, self.reference)

    def evaluate(
        self,
        model: nn.Module,
        test_sets: Any,
        *,
        classes: Sequence[Iterable[int]] | None = None,
    ) -> list[float]:
        """Fill row k, and return it. Another call with the same k replaces the row.

        :param test_sets: a list with a dataset or loader for each of tasks 1 to k.
        :param classes: the classes of each of those tasks. ``test_sets`` is then one
            dataset or loader for all, which is split by them.
        """
        if classes is not None:
            test_sets = _split(as_loader(test_sets), classes)
            if self._function is not None:
                test_sets = [loader.dataset for loader in test_sets]
        elif not isinstance(test_sets, (list, tuple)):
            raise ValueError(
                "test_sets must be a list with one for each task so far: to split one "
                "test set, pass classes="
            )
        k, done = len(test_sets), len(self._rows)
        if not k or k not in (done, done + 1):
            raise ValueError(
                f"evaluate got {k} test sets after {done} tasks: call it after each "
                f"task, with the test sets of the tasks so far"
            )
        with torch.no_grad(), evaluation_mode(model) as bare:
            if self._function is None:
                row = self._accuracies(bare, [*map(as_loader, test_sets)])
            else:
                row = [float(self._function(bare, data)) for data in test_sets]
        row = ranks.gather(row)[0]
        if not all(map(math.isfinite, row)):
            raise ValueError(f"the scores are not finite: {row}")
        self._rows[k - 1 :] = [row]
        return list(row)

    def _accuracies(self, model: nn.Module, loaders: list[DataLoader]) -> list[float]:
        try:
            by_task = [set(classes_of(loader.dataset)) for loader in loaders]
            if self.head == "multi" and min(map(len, by_task)) < 2:
                raise ValueError(
                    "a task has one class, so head='multi' would give 100%"
                )
            seen = set().union(*by_task) if self.head == "single" else None
            return [
                _accuracy(
                    model, loader, max(labels), labels if self.head == "multi" else seen
                )
                for loader, labels in zip(loaders, by_task)
            ]
        except NoClassesError as error:
            raise ValueError(
                f"accuracy needs one class for each sample, and {error}: give "
                f"AccuracyMatrix a score"
            ) from None

    def __str__(self) -> str:
        if not self._rows:
            return "Nothing has been evaluated."
        k, values = len(self), {"A": measures.average_accuracy(self)}
        if k > 1:
            values["F"] = measures.forgetting(self)
        if (
            self.reference
            and k <= len(self.reference)
            and self.reference[k - 1] is not None
        ):
            values["I"] = measures.intransigence(self, self.reference)
        if self.score is None:
            parts = [f"{name} = {100 * value:.1f}%" for name, value in values.items()]
        else:
            parts = [f"{name} = {value:.4g}" for name, value in values.items()]
        what = "Accuracy" if self.score is None else self.score.name
        return f"{what} after task {k}: {', '.join(parts)}"

    __repr__ = __str__

    def _setting(self) -> State:
        return {"head": self.head, "score": self.score and list(self.score)}

    def state_dict(self) -> State:
        """Give the rows so far, as plain values."""
        rows = [list(row) for row in self._rows]
        return {**format_header("AccuracyMatrix"), **self._setting(), "rows": rows}

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned."""
        state = upgraded(state, "AccuracyMatrix")
        for key, expected in self._setting().items():
            if state[key] != expected:
                raise ValueError(
                    f"the state is for {key}={state[key]!r}, not {expected!r}"
                )
        self._rows = [list(row) for row in state["rows"]]

    def _helpers_as_data(self) -> Attributes:
        return {"score": self._setting()["score"]}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        return {"score": pickled["score"] and Score(*pickled["score"])}


def _split(loader: DataLoader, classes: Sequence[Iterable[int]]) -> list[DataLoader]:
    labels, loaders = classes_of(loader.dataset), []
    groups = [set(map(int, of_task)) for of_task in classes]
    for task, group in enumerate(groups, 1):
        indices = [index for index, label in enumerate(labels) if label in group]
        if not indices:
            raise ValueError(f"the test set has none of the classes of task {task}")
        of_task = Subset(loader.dataset, indices)
        loaders.append(
            DataLoader(of_task, loader.batch_size, collate_fn=loader.collate_fn)
        )
    return loaders


def _accuracy(
    model: nn.Module, loader: DataLoader, largest_label: int, allowed: set[int] | None
) -> float:
    """Measure the accuracy on one test set. Each rank runs its share."""
    size = len(loader.dataset)  # type: ignore[arg-type]
    samples = OrderedSamples(model, loader, ranks.own_share([*range(size)]))
    candidates = None if allowed is None else [(0, label) for label in allowed]
    tally, single_outputs = Tally(candidates, None, None), []
    for _, batch in samples.all_batches():
        outputs, targets, *_ = samples.predict(batch)
        check_outputs(outputs, largest_label)
        if isinstance(outputs, Tensor) and not (outputs < math.inf).all():
            raise ValueError("the model's outputs are not finite")
        if _has_one_score(outputs, targets):
            single_outputs.append((outputs.flatten(), targets))
        else:
            tally.add(outputs, 0, targets)
    if single_outputs:
        scores, targets = map(torch.cat, zip(*single_outputs))
        tally.add((scores > _threshold(samples, scores)).long(), 0, targets)
    right, seen = map(sum, zip(*ranks.gather((int(tally.right), int(tally.seen)))))
    return right / seen


def _has_one_score(outputs: Output, targets: Targets) -> bool:
    """Tell whether the model gives one number a sample, for two classes."""
    is_real = isinstance(outputs, Tensor) and outputs.is_floating_point()
    return is_real and outputs.numel() == len(targets)


def _threshold(samples: OrderedSamples, scores: Tensor) -> float:
    """Find where class 1 begins: at 0 for a logit, and at ½ for a probability."""
    if scores.min() < 0 or scores.max() > 1:
        return 0
    with _Probabilities() as made:
        outputs = samples.predict(samples.load([0, 0])).logits
    if any(torch.isin(outputs, values.to(outputs)).all() for values in made.results):
        return 0.5
    raise ValueError(
        "the model's one output is always between 0 and 1, and not from a sigmoid, so "
        "it may be a logit or a probability: give AccuracyMatrix a score"
    )


class _Probabilities(TorchDispatchMode):
    """Collects what the sigmoids and softmaxes in a block give."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Tensor] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__.strip("_") in ("sigmoid", "softmax"):
            self.results.append(result)
        return result
