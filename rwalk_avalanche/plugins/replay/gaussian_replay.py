"""Replaying draws from each class's Gaussians, in place of stored samples."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.distributed import DistributedHelper
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from ..._avalanche.callback_order import runs_first, runs_last
from ..._avalanche.experiences import (
    is_part_of_task,
    lacks_boundaries,
    whole_task,
)
from ..._avalanche.strategies import (
    Strategy,
    criterion_of,
    device_of,
    from_all_ranks,
    is_multi_task,
    restored_afterwards,
)
from ..._base.held_statistics import hold_running_statistics
from ..._base.labels import Heads, TaskClass, class_table, group_indices, head_rows
from ..._base.no_trace import own_randomness
from ..._base.parameters import find_layer, unwrap
from ..._stored.pickles import Attributes, public
from ..._stored.states import State, format_header, upgraded
from ...replay.features import layers_up_to, observe
from ...replay.gaussians import GaussianStore
from ..labels import by_head, classes_needed_by
from ..loss_shaping import shaped_loss
from ..strategy_samples import StrategySamples
from .mixing import ClassMixer, Counts

# The drift of a layer's output is fitted to this many samples at most. It needs the
# square of the layer's width in memory, so a wider layer is not followed.
_DRIFT_SAMPLES, _DRIFT_WIDTH = 5000, 4096


@dataclass
class _Replay:
    """The rows that one step adds."""

    keys: Tensor  # the task and label of each
    output: Tensor | None = None
    is_in_loss: bool = False
    undo_forward: ExitStack = field(default_factory=ExitStack)


@public
class GaussianReplayPlugin(ClassMixer):
    """Replays old classes from a few Gaussians each, and stores no sample.

    At the end of an experience, each of its classes is split into parts. A part keeps
    its mean, its ``rank`` main directions and the variance that these leave. Each later
    batch is joined by as many fresh draws as it has samples, under logit adjustment.
    Other plugins and the metrics see only the real samples. This is no formal privacy.

    :param parts: the most Gaussians for a class.
    :param rank: the directions of each. A class takes parts × (rank + 2) samples' room.
    :param layer_name: model this layer's output in place of the inputs, and replay it
        into the layers above. All of the model's output must come through that layer.
        The layers below learn only to tell the experience's own classes apart, and
        their BatchNorm keeps its running statistics. As they learn, the Gaussians
        follow an output of up to 4,096 values.

    Example::

        plugins = [RWalkPlugin(), GaussianReplayPlugin(), InMemoryPlugin()]
        make_strategy(plugins=plugins).train(benchmark.train_stream)
    """

    _pickle_kind = "Gaussian replay"
    _replay: _Replay | None = None
    _held_statistics: ExitStack | None = None
    _features_before: Tensor | None = None  # of the open task's samples, as it began

    def __init__(
        self, parts: int = 8, rank: int = 16, *, layer_name: str | None = None
    ) -> None:
        super().__init__("logit-adjusted")
        self.layer_name = layer_name
        self._store = GaussianStore(parts, rank)
        self._task_counts: Counts = {}  # of the task that is training
        self._absent: set[TaskClass] = set()  # by head: what that task lacks

    @property
    def parts(self) -> int:
        """Give the most Gaussians for a class."""
        return self._store.components

    @property
    def rank(self) -> int:
        """Give the number of directions of each Gaussian."""
        return self._store.rank

    def before_training(self, strategy: Strategy, **kwargs: object) -> None:
        """Refuse, before any training, what cannot work."""
        super().before_training(strategy)
        for other in strategy.plugins:
            if (
                other is not self
                and isinstance(other, ClassMixer)
                and other._shapes_loss()
            ):
                raise ValueError(
                    f"GaussianReplayPlugin and {type(other).__name__} would both make "
                    f"up for the class counts: give exemplars mixing='pooled'"
                )
        if self.layer_name is not None:
            find_layer(unwrap(strategy.model), self.layer_name)

    @runs_last
    def before_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Count how often each class will train: old ones share as many as the new."""
        self._clear_up()
        experience, data = strategy.experience, strategy.adapted_dataset
        if lacks_boundaries(experience):
            raise ValueError(
                "GaussianReplayPlugin needs whole classes to fit: split the online "
                "stream with access_task_boundaries=True"
            )
        if not self._begins_task and self._task_counts:
            return
        data = whole_task(experience).dataset if is_part_of_task(experience) else data
        counts = self._task_counts = Counter(classes_needed_by(self, strategy, data))
        # What the fit would refuse at the end of the task is refused now.
        for key, count in counts.items():
            self._store.check_size(key, count)
        if len(data):
            self._check_shape(strategy, data.subset([0]))
        self._features_before = None
        if len(data) and self._can_follow(strategy, data.subset([0])):
            self._features_before = self._drifting_features(strategy)
        model, stored = strategy.model, self._store.classes
        self._absent = set(by_head(stored, model)) - set(by_head(counts, model))
        self._has_counted_draws = False
        self._set_counts(strategy, counts)

    def _with_replayed(self, counts: Counts) -> Counts:
        classes: Any = self._store.classes
        draws: Any = {key: sum(counts.values()) / len(classes) for key in classes}
        return Counter(counts) + Counter(draws)

    def _original_sizes(self) -> Counts:
        stored = {key: model.samples for key, model in self._store.classes.items()}
        return Counter(stored) + Counter(self._task_counts)

    def _check_shape(self, strategy: Strategy, one_sample: AvalancheDataset) -> None:
        shape = self._read(strategy, one_sample, [0]).shape[1:]
        if self.layer_name is None:
            with own_randomness():
                in_training = torch.as_tensor(one_sample.train()[0][0]).shape
            if (
                in_training != shape
                and StrategySamples(strategy, one_sample).is_stacked
            ):
                raise ValueError(
                    f"the Gaussians model inputs of shape {list(shape)}, as the "
                    f"evaluation transform gives them, and training has shape "
                    f"{list(in_training)}: give both one shape, or use a layer_name"
                )

    @runs_first
    def before_training_epoch(self, strategy: Strategy, **kwargs: object) -> None:
        """Keep the features still: running statistics drift even in frozen layers."""
        super().before_training_epoch(strategy)
        data, name = strategy.adapted_dataset, self.layer_name
        if name is None or self._held_statistics is not None or not len(data):
            return
        below = layers_up_to(StrategySamples(strategy, data.subset([0])), name)
        if not self._store.classes:  # nothing can go stale yet
            below = [layer for layer in below if _is_frozen(layer)]
        self._held_statistics = hold_running_statistics(below)

    # ------------------------------------------------------------------ a step

    @runs_last
    def before_forward(self, strategy: Strategy, **kwargs: object) -> None:
        """Let draws go through this forward pass, behind the real samples."""
        if not self._store.classes:
            return
        count, ranks = len(strategy.mb_y), DistributedHelper.world_size
        share = slice(DistributedHelper.rank, None, ranks)  # ranks may share their seed
        draws, keys = (
            t[share] for t in self._store.draw(count * ranks, device_of(strategy))
        )
        self._replay = replay = _Replay(keys)
        if self.layer_name is not None:
            self._join_layer(strategy, self.layer_name, draws, replay)
            return
        batch, (tasks, labels) = strategy.mbatch, keys.unbind(1)
        replay.undo_forward.callback(setattr, strategy, "mbatch", batch)
        added = [draws, labels, tasks][: len(batch)]
        strategy.mbatch = [torch.cat([a, b.to(a)]) for a, b in zip(batch, added)]

    def _join_layer(
        self, strategy: Strategy, name: str, draws: Tensor, replay: _Replay
    ) -> None:
        """Add a detached copy of the layer's output to it, and then the draws.

        The layers below see new samples alone. A loss against old classes would teach
        them to move every input away from those, so only the copy meets old classes.
        """
        model = unwrap(strategy.model)
        heads = [m for m in model.modules() if isinstance(m, MultiTaskModule)]
        real_keys = torch.zeros_like(replay.keys)
        real_keys[:, 0] = strategy.mb_task_id if heads else 0
        real_keys[:, 1] = strategy.mb_y
        replay.keys = torch.cat([real_keys, replay.keys])
        tasks = replay.keys[:, 0]

        def add_rows(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return torch.cat([output, output.detach(), draws.to(output)])

        def add_tasks(module: nn.Module, inputs: Any) -> Any:
            if len(inputs) == 2 and getattr(inputs[1], "shape", ()) == (len(draws),):
                is_above = len(inputs[0]) > len(draws)
                return (inputs[0], torch.cat([inputs[1], tasks])) if is_above else None
            return None

        hooks = [head.register_forward_pre_hook(add_tasks) for head in heads]
        for hook in *hooks, find_layer(model, name).register_forward_hook(add_rows):
            replay.undo_forward.enter_context(hook)

    def _offset(
        self, logits: Tensor, heads: Heads, y: Tensor, in_loss: bool
    ) -> Tensor | None:
        """Leave only the task's classes in the loss that reaches below the layer."""
        is_replayed = self._replay is not None and self._replay.is_in_loss
        if self.layer_name is None or is_replayed:
            return super()._offset(logits, heads, y, in_loss)
        is_only_loss = in_loss and not self._store.classes  # no copy meets the others
        if (offset := super()._offset(logits, heads, y, is_only_loss)) is None:
            return None
        absent = class_table(dict.fromkeys(self._absent, True), False, logits)
        is_label = torch.arange(logits.shape[1], device=y.device) == y[:, None]
        return offset.masked_fill(
            absent[head_rows(heads, absent)] & ~is_label, -math.inf
        )

    @runs_first
    def after_forward(self, strategy: Strategy, **kwargs: object) -> None:
        """Take the draws out of the batch and the output again."""
        if (replay := self._replay) is not None:
            replay.undo_forward.close()
            output, sizes = strategy.mb_output, [len(strategy.mb_y), len(replay.keys)]
            if len(output) != sum(sizes):
                raise ValueError(self._explain_lost_rows(strategy))
            strategy.mb_output, replay.output = output.split(sizes)
        super().after_forward(strategy)

    def _explain_lost_rows(self, strategy: Strategy) -> str:
        if self.layer_name is None:
            return (
                f"GaussianReplayPlugin cannot join the batches of "
                f"{type(strategy).__name__}, which adds rows of its own"
            )
        return (
            f"the draws that joined layer {self.layer_name!r} did not reach the output "
            f"of {type(strategy).__name__}: the layer must run once, on the whole "
            f"batch, outside torch.compile"
        )

    @runs_first
    def before_backward(self, strategy: Strategy, **kwargs: object) -> None:
        """Add the loss of the added rows, which weigh as much as real samples."""
        super().before_backward(strategy)
        if (replay := self._replay) is not None and replay.output is not None:
            count, criterion = len(strategy.mb_y), criterion_of(strategy)
            replay.is_in_loss = True
            for keys, output in zip(
                replay.keys.split(count), replay.output.split(count)
            ):
                tasks, labels = keys.unbind(1)
                heads = tasks if is_multi_task(strategy.model) else 0
                loss = shaped_loss(strategy, criterion, output, heads, labels)
                strategy.loss = strategy.loss + loss
        self._replay = None

    def before_eval(self, strategy: Strategy, **kwargs: object) -> None:
        """Clear up after a forward pass that raised."""
        super().before_eval(strategy)
        if self._replay is not None:
            self._replay.undo_forward.close()

    def _experience_ended(self, strategy: Strategy) -> None:
        self._clear_up()
        has_ended_task = self._remembered_with is not None
        super()._experience_ended(strategy)
        if has_ended_task:
            self._features_before = None

    def _clear_up(self) -> None:
        if self._replay is not None:
            self._replay.undo_forward.close()
        if self._held_statistics is not None:
            self._held_statistics.close()
        self._replay = self._held_statistics = None

    # ------------------------------------------------------------------ fitting

    def _read(
        self, strategy: Strategy, data: AvalancheDataset, indices: list[int]
    ) -> Tensor:
        """Read the inputs of these samples, or the layer's outputs, onto the CPU."""
        samples = StrategySamples(strategy, data.subset(indices))
        if self.layer_name is not None:
            return observe(samples, lambda seen: seen.layer.cpu(), self.layer_name)
        with restored_afterwards(strategy):
            batches = [samples.load(chunk) for chunk in samples.chunks]
        first = batches[0]
        if (
            not isinstance(first, list)
            or len(first) > 3
            or not first[0].is_floating_point()
        ):
            raise ValueError(
                "GaussianReplayPlugin can model inputs only as floats, in batches of "
                "(input, label, task): for other data, give it a layer_name"
            )
        return torch.cat([batch[0].cpu() for batch in batches])

    def _can_follow(self, strategy: Strategy, one_sample: AvalancheDataset) -> bool:
        """Tell whether there are Gaussians of a narrow layer that training can move."""
        if self.layer_name is None or not self._store.classes:
            return False
        trains = observe(
            StrategySamples(strategy, one_sample),
            lambda seen: torch.tensor([seen.layer.requires_grad]),
            self.layer_name,
            with_graph=True,
        )
        return bool(trains) and math.prod(self._store.shape) <= _DRIFT_WIDTH

    def _drifting_features(self, strategy: Strategy) -> Tensor:
        """Read the layer's output for the same samples of the task at each call."""
        data = whole_task(strategy.experience).dataset
        with own_randomness(seed=0):
            chosen = torch.randperm(len(data))[:_DRIFT_SAMPLES]
            return self._read(strategy, data, chosen.sort()[0].tolist())

    def _remember(self, strategy: Strategy) -> None:
        if self._features_before is not None:
            self._store.follow(self._features_before, self._drifting_features(strategy))
        data, classes = whole_task(strategy.experience).dataset, {**self._store.classes}
        arrivals = group_indices(classes_needed_by(self, strategy, data))
        for key, indices in arrivals.items():
            read = partial(self._read, strategy, data.subset(indices))
            classes[key] = self._store.fitted(key, len(indices), read)
        self._store.keep(from_all_ranks(classes)[0])

    def _contents(self) -> Any:
        return self._store.classes

    def _set_contents(self, contents: Any) -> None:
        self._store.keep(contents)

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> State:
        """Give the Gaussians, as tensors and plain values."""
        settings = {"layer_name": self.layer_name, "chunks_seen": self._chunks_seen}
        return {
            **format_header("GaussianReplayPlugin"),
            **settings,
            **self._store.encode(),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned, which had this layer and rank."""
        state = upgraded(state, "GaussianReplayPlugin")
        if state["layer_name"] != self.layer_name:
            raise ValueError(
                f"the state is for layer_name={state['layer_name']!r}, not "
                f"{self.layer_name!r}"
            )
        self._store.decode(state)
        self._chunks_seen, self._task_counts = state["chunks_seen"], {}

    def _helpers_as_data(self) -> Attributes:
        store = {"components": self.parts, **GaussianReplayPlugin.state_dict(self)}
        transient = {"_replay": None, "_held_statistics": None}
        return {**super()._helpers_as_data(), "_store": store, **transient}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        store = GaussianStore.from_pickled(pickled["_store"], "GaussianReplayPlugin")
        return {**super()._helpers_from_data(pickled), "_store": store}


def _is_frozen(layer: nn.Module) -> bool:
    weights = list(layer.parameters())
    return bool(weights) and not any(weight.requires_grad for weight in weights)
