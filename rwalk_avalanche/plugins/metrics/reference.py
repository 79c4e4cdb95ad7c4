"""The jointly trained reference models that intransigence is measured against."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

from avalanche.benchmarks import CLScenario
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from avalanche.training.supervised import JointTraining
from tqdm.auto import tqdm

from ..._avalanche.callback_order import OrderFreePlugin, runs_first
from ..._avalanche.datasets import task_labels
from ..._avalanche.experiences import Experience, join_tasks
from ..._avalanche.loaders import is_stock_balanced, use_plain_loader
from ..._avalanche.strategies import Strategy
from ..._base.checks import check_choice, check_count
from ..._base.no_trace import seeded
from ..loss_mask import HEADS, LossMaskPlugin
from .measures import References, rwalk_metrics


def reference_accuracies(
    make_strategy: Callable[[], Strategy],
    benchmark: CLScenario,
    *,
    head: str | None = None,
    last_only: bool = False,
    stream: str = "test",
    seed: int = 0,
    progress: bool = True,
) -> list[float | None]:
    """Measure each a*_k: task k's accuracy after training on tasks 1 to k at once.

    The caller's random state is as before afterwards.

    :param make_strategy: returns a new ``Naive`` or ``JointTraining`` with a new model.
    :param benchmark: has a ``train_stream``, and the stream to test on.
    :param head: ``"single"`` trains and predicts among the classes of tasks 1 to k,
        ``"multi"`` among each task's own, and None among all of the model's outputs.
    :param last_only: train only the model for all tasks. The other entries are None.
    :param stream: the name of the stream to test on.
    :param seed: each model starts from this random state.
    :param progress: show a progress bar.

    Example::

        reference = reference_accuracies(make_strategy, benchmark, head="single")
        metrics = rwalk_metrics(reference, head="single")
    """
    check_choice("head", head, (None, *HEADS))
    check_count("seed", seed)
    tests = list(benchmark.streams[check_choice("stream", stream, benchmark.streams)])
    tasks = list(benchmark.train_stream)
    if len(tests) == 1:  # for all tasks: the metric splits it by their classes
        tests *= len(tasks)
    if len(tests) < len(tasks):
        raise ValueError(
            f"each of the {len(tasks)} tasks needs a test set, and stream {stream!r} "
            f"has {len(tests)}"
        )
    result = References([None] * len(tasks))
    result.stream, result.head = stream, head
    counts = [len(tasks)] if last_only else range(1, len(tasks) + 1)
    for k in tqdm(counts, "reference models", disable=not progress):
        with seeded(seed):
            result[k - 1] = _accuracy(make_strategy(), tasks[:k], tests[k - 1], head)
    return result


def _accuracy(
    strategy: Strategy, tasks: Sequence[Experience], test: Experience, head: str | None
) -> float:
    if strategy.clock.train_iterations:
        raise ValueError(
            "make_strategy must return a new, untrained strategy each time"
        )
    (metric,) = rwalk_metrics(head=head, suffix="_reference")
    strategy.evaluator.metrics = [*strategy.evaluator.metrics, metric]
    strategy.plugins.insert(0, _AnyBatchSize())
    if head is not None:
        strategy.plugins.insert(0, LossMaskPlugin(head))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rwalk_metrics: no Average")
        if isinstance(strategy, JointTraining):
            strategy.train(tasks, eval_streams=[])
        else:
            strategy.train(_joined(strategy, tasks), eval_streams=[])
        if not all(weight.isfinite().all() for weight in strategy.model.parameters()):
            raise ValueError(f"the reference model of {len(tasks)} tasks diverged")
        strategy.eval(test)
    accuracy = metric.matrix(test.origin_stream.name)[-1][-1]
    if accuracy is None:
        raise ValueError(f"task {len(tasks)} has no test samples of its classes")
    return accuracy


def _joined(strategy: Strategy, tasks: Sequence[Experience]) -> Experience:
    """Make one experience of all ``tasks``, and grow the model to fit them."""
    strategy.make_optimizer()  # so that it can follow the parameters that grow
    for task in tasks:
        avalanche_model_adaptation(strategy.model.train(), task)
    return join_tasks(strategy, tasks)


class _AnyBatchSize(OrderFreePlugin):
    """Avalanche's loader puts every task in each batch, and fails on too many."""

    def after_train_dataset_adaptation(
        self, strategy: Strategy, **kwargs: object
    ) -> None:
        self._batch_size = strategy.train_mb_size
        tasks = len(set(task_labels(strategy.adapted_dataset)))
        strategy.train_mb_size = max(self._batch_size, tasks)

    @runs_first
    def before_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        if strategy.train_mb_size != getattr(
            self, "_batch_size", strategy.train_mb_size
        ):
            strategy.train_mb_size = self._batch_size
            if is_stock_balanced(strategy.dataloader):
                use_plain_loader(strategy)
            else:
                strategy.make_train_dataloader(**kwargs)
