"""The solved head as an Avalanche plugin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._avalanche.callback_order import runs_first, runs_second
from .._avalanche.experiences import whole_task
from .._avalanche.strategies import Strategy, buffers_of, is_multi_task
from .._base.checksums import weights_checksum
from .._base.labels import Heads
from .._stored.pickles import Attributes, public
from ..heads.solver import HeadSolver, SolverHolder
from .labels import classes_needed_by
from .loss_shaping import LossShaper
from .replay.mixing import ClassMixer
from .strategy_samples import StrategySamples


@public
class SolvedHeadPlugin(SolverHolder, LossShaper):
    """Solves the head after each experience, so that one head needs no stored sample.

    An experience trains with a loss among its own classes. The plugin then measures how
    the features have moved, moves the old classes' means and covariance with them, and
    puts their linear discriminant in the head. The model needs nothing else to predict,
    and never predicts a class that it has not seen. A regulariser beside it holds the
    layers below. Beside a replay plugin, the loss is that plugin's.

    :param layer_name: the head. By default it is the model's last linear layer.

    Example::

        plugins = [RWalkPlugin(fisher="kronecker"), SolvedHeadPlugin()]
        strategy = make_strategy(plugins=plugins)
        strategy.train(benchmark.train_stream)
        assert AccuracyMatrix().evaluate(strategy.model, [test])[0] > 0.8
    """

    _has_replay = False
    _exemplars: Any = ()  # the buffers as the task began
    _solve_again: Callable[[], None] | None = None  # until the experience has ended

    def __init__(self, layer_name: str | None = None) -> None:
        super().__init__()
        self._solver = HeadSolver(layer_name)

    def before_training(self, strategy: Strategy, **kwargs: object) -> None:
        """Refuse a model that has a head for each task."""
        if is_multi_task(strategy.model):
            raise ValueError("cannot solve this head: the model has one for each task")

    @runs_first
    def before_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Let the head predict among the classes that will train."""
        data, solver = whole_task(strategy.experience).dataset, self._solver
        self._has_replay = self.has_replay(strategy)
        self._exemplars = [buffer for buffer in buffers_of(strategy) if len(buffer)]
        if len(data) and (self._begins_task or solver.classes is None):
            classes = {label for _, label in classes_needed_by(self, strategy, data)}
            if self._has_replay:
                classes |= set(solver.seen_classes())
            solver.begin_task(StrategySamples(strategy, data))
            solver.train_on(strategy.model, classes)
        self._wrap_criterion(strategy)

    @staticmethod
    def has_replay(strategy: Strategy) -> bool:
        """Tell whether old classes are replayed, and so stay in the loss."""
        has_mixer = any(ClassMixer in type(p).__mro__ for p in strategy.plugins)
        return has_mixer or bool(buffers_of(strategy))

    def _shapes_loss(self) -> bool:
        return not self._has_replay and self._solver.classes is not None

    def _offset(
        self, logits: Tensor, heads: Heads, y: Tensor, in_loss: bool
    ) -> Tensor | None:
        return self._solver.offsets(logits) if self._shapes_loss() else None

    @runs_second
    def after_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Solve: after the Fisher and the exemplars, and before any evaluation."""
        is_open = self._solver.classes is not None
        if is_open and self._ends_task(strategy):
            self._solve(strategy)

    def _solve(self, strategy: Strategy) -> None:
        open_task = dict(vars(self._solver))
        datasets = whole_task(strategy.experience).dataset, *self._exemplars
        samples, *exemplars = (StrategySamples(strategy, data) for data in datasets)
        self._solver.end_task(samples, exemplars)
        solved = weights_checksum(strategy.model, with_solved_head=True)

        def solve_again() -> None:
            if weights_checksum(strategy.model, with_solved_head=True) != solved:
                vars(self._solver).update(open_task)
                self._solver.end_task(samples, exemplars)

        self._solve_again = solve_again

    def _experience_ended(self, strategy: Strategy) -> None:
        """Solve again if another plugin has changed the weights since."""
        super()._experience_ended(strategy)
        solve_again, self._solve_again, self._exemplars = self._solve_again, None, ()
        if solve_again is not None:
            solve_again()

    def _helpers_as_data(self) -> Attributes:
        return {**super()._helpers_as_data(), "_exemplars": (), "_solve_again": None}
