"""The paper's four rules for choosing exemplars, as Avalanche selection strategies."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.storage_policy import ExemplarsSelectionStrategy
from torch import Tensor

from ..._avalanche.strategies import Strategy, from_main_process
from ..._base.checks import Setting, check_count, optional
from ..._stored.pickles import public
from ...replay import ranking
from ...replay.planes import plane_distances
from ..strategy_samples import StrategySamples


class _Ranking(Sequence[int]):
    """Indices, best first, worked out only as far as they are read.

    Avalanche does not tell a selection strategy the quota, but slices its answer.
    """

    def __init__(self, size: int, first: Callable[[int], list[int]]) -> None:
        self._size, self._first = size, first
        self._known: list[int] = []

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, item: Any) -> Any:
        places = range(self._size)[item]
        wanted = places if isinstance(item, slice) else [places]
        count = max(wanted, default=-1) + 1
        if count > len(self._known):
            self._known = from_main_process(
                self._first(max(count, 2 * len(self._known)))
            )
        picks = [self._known[place] for place in wanted]
        return picks if isinstance(item, slice) else picks[0]

    def __iter__(self) -> Iterator[int]:
        return (self[place] for place in range(self._size))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == list(other)

    def __repr__(self) -> str:
        return repr(self[:])


class RandomRule(ExemplarsSelectionStrategy):
    """A rule that draws, from torch's random state or from a seed of its own."""

    seed = Setting(optional(check_count))

    def __init__(self, *, seed: int | None = None) -> None:
        self.seed = seed
        self._draws = 0

    def _sample(self, weights: Tensor) -> Tensor:
        return ranking.sampled_order(weights, self._next_generator())

    def _next_generator(self) -> torch.Generator | None:
        generator = None
        if self.seed is not None:
            seed = np.random.SeedSequence([self.seed, self._draws]).generate_state(1)
            generator = torch.Generator().manual_seed(int(seed[0]))
        self._draws += 1
        return generator

    @abstractmethod
    def _order(self, strategy: Strategy, data: AvalancheDataset) -> Tensor:
        """Rank all the indices of ``data``, which is not empty, best first."""

    def make_sorted_indices(
        self, strategy: Strategy, data: AvalancheDataset
    ) -> list[int]:
        """Rank the indices of ``data``, best first."""
        return (
            from_main_process(self._order(strategy, data).tolist()) if len(data) else []
        )


@public
class UniformSelectionStrategy(RandomRule):
    """Exemplars at random.

    :param seed: for a random state of its own. Without one, torch's is used.

    Example::

        rule = UniformSelectionStrategy(seed=0)
        strategy = make_strategy(plugins=[ExemplarReplayPlugin(10, selection=rule)])
        strategy.train(benchmark.train_stream)
    """

    def _order(self, strategy: Strategy, data: AvalancheDataset) -> Tensor:
        return self._sample(torch.ones(len(data)))

    def merge(self, kept: int, seen: int, new: int, count: int) -> list[int]:
        """Choose uniformly among earlier exemplars and new samples of one class."""
        picks = ranking.uniform_merge(kept, seen, new, count, self._next_generator())
        return from_main_process(picks)


@public
class EntropySelectionStrategy(RandomRule):
    """Exemplars drawn without replacement, with odds ∝ the softmax's entropy.

    :param sample: if False, take those of highest entropy.
    :param seed: for a random state of its own. Without one, torch's is used.

    Example::

        rule = EntropySelectionStrategy(sample=False)
        strategy = make_strategy(plugins=[ExemplarReplayPlugin(10, selection=rule)])
        strategy.train(benchmark.train_stream)
    """

    def __init__(self, *, sample: bool = True, seed: int | None = None) -> None:
        super().__init__(seed=seed)
        self.sample = sample

    def _order(self, strategy: Strategy, data: AvalancheDataset) -> Tensor:
        entropies = ranking.entropies(StrategySamples(strategy, data))
        return (
            self._sample(entropies)
            if self.sample
            else (-entropies).argsort(stable=True)
        )


@public
class PlaneDistanceSelectionStrategy(RandomRule):
    """Exemplars drawn without replacement, with odds ∝ 1/d, where d = φ(x)ᵀw_y.

    Samples with d ≤ 0 are at or beyond the boundary. They come first, in random order.

    :param layer_name: the layer whose output is φ. By default φ is the input of the
        classifier, the last layer to run that has a weight matrix.
    :param sample: if False, take those of smallest d.
    :param seed: for a random state of its own. Without one, torch's is used.

    Example::

        rule = PlaneDistanceSelectionStrategy(seed=0)
        strategy = make_strategy(plugins=[ExemplarReplayPlugin(10, selection=rule)])
        strategy.train(benchmark.train_stream)
    """

    def __init__(
        self,
        layer_name: str | None = None,
        *,
        sample: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed=seed)
        self.layer_name = layer_name
        self.sample = sample

    def _order(self, strategy: Strategy, data: AvalancheDataset) -> Tensor:
        distances = plane_distances(StrategySamples(strategy, data), self.layer_name)
        if self.sample:
            return self._sample(ranking.inverse_distance(distances))
        return distances.argsort(stable=True)


@public
class MeanOfFeaturesSelectionStrategy(ExemplarsSelectionStrategy):
    """Exemplars added greedily so that their mean feature is closest to the class's.

    Features are scaled to unit length. The cost is O(n·f·m) for m of n samples.

    :param layer_name: the layer whose output is the feature. By default it is the input
        of the classifier, the last layer to run that has a weight matrix.

    Example::

        from avalanche.training.plugins import ReplayPlugin
        from avalanche.training.storage_policy import ParametricBuffer

        buffer = ParametricBuffer(40, "class", MeanOfFeaturesSelectionStrategy())
        strategy = make_strategy(plugins=[ReplayPlugin(40, storage_policy=buffer)])
        strategy.train(benchmark.train_stream)
    """

    def __init__(self, layer_name: str | None = None) -> None:
        self.layer_name = layer_name

    def make_sorted_indices(
        self, strategy: Strategy, data: AvalancheDataset
    ) -> Sequence[int]:
        """Rank the indices of ``data``, best first."""
        if not len(data):
            return []
        features = ranking.features(StrategySamples(strategy, data), self.layer_name)
        return _Ranking(len(data), partial(ranking.mean_of_features, features))


RULES: dict[str, Callable[[], Any]] = {
    "uniform": UniformSelectionStrategy,
    "plane": PlaneDistanceSelectionStrategy,
    "entropy": EntropySelectionStrategy,
    "mof": MeanOfFeaturesSelectionStrategy,
}
