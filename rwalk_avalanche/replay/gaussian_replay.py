"""Replaying draws from each class's Gaussians, in place of stored samples."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from typing import Any, Mapping, NamedTuple

import torch
from avalanche.distributed import DistributedHelper
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from .._avalanche.callback_order import runs_first, runs_last
from .._avalanche.experiences import (
    count_part,
    is_part_of_task,
    lacks_boundaries,
    whole_task,
)
from .._avalanche.extra_passes import BatchReader, borrowed, group_indices
from .._avalanche.labels import TaskClass, classes_needed_by
from .._avalanche.strategies import Strategy, criterion_of, device_of, from_all_ranks
from ..core.checks import check_count, check_stamp, stamp
from ..core.no_trace import own_randomness
from ..core.parameters import unwrap
from ..plugins.loss_shaping import by_head, class_table, head_rows, shaped_loss
from . import gaussians
from .features import find_layer, observe
from .mixing import ClassMixer

_MOST_SAMPLES = 20_000  # that one fit uses


class _ClassModel(NamedTuple):
    mixture: gaussians.Mixture
    samples: int  # that it stands for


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
        The layers below learn only to tell the experience's own classes apart.

    Example::

        plugins = [RWalkPlugin(), GaussianReplayPlugin(), InMemoryPlugin()]
        make_strategy(plugins=plugins).train(benchmark.train_stream)
    """

    def __init__(
        self, parts: int = 8, rank: int = 16, *, layer_name: str | None = None
    ) -> None:
        super().__init__("logit-adjusted")
        self.parts = check_count("parts", parts, low=1)
        self.rank = check_count("rank", rank)
        self.layer_name = layer_name
        self._classes: dict[TaskClass, _ClassModel] = {}
        self._shape: list[int] = []  # of one sample
        self._absent: set[TaskClass] = set()  # by head: what the experience lacks
        self._reset_transient()

    def _reset_transient(self) -> None:
        self._on_device: tuple[gaussians.Mixture, Tensor] | None = None  # and its keys
        self._hooks: list[Any] = []
        self._real_batch: Any = None
        self._added: Tensor | None = None  # task and label of each row that a step adds
        self._added_output: Tensor | None = None
        self._replaying = False

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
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
    def before_training_exp(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """Count how often each class will train: old ones share as many as the new."""
        self._end_forward(strategy)
        self._reset_transient()
        experience, data = strategy.experience, strategy.adapted_dataset
        if lacks_boundaries(experience):
            raise ValueError(
                "GaussianReplayPlugin needs whole classes to fit: split the online "
                "stream with access_task_boundaries=True"
            )
        self._parts = count_part(experience, self._parts)
        if self._parts > 1 and self._counts:
            return
        data = whole_task(experience).dataset if is_part_of_task(experience) else data
        counts: Any = Counter(classes_needed_by(self, strategy, data))
        if len(data):
            self._read(strategy, data.subset([0]))  # it raises now, if it will later
        model = strategy.model
        self._absent = set(by_head(self._classes, model)) - set(by_head(counts, model))
        counts.update({key: len(data) / len(self._classes) for key in self._classes})
        self._set_counts(
            strategy, {key: count for key, count in counts.items() if count}
        )

    # ------------------------------------------------------------------ a step

    @runs_last
    def before_forward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Let draws go through this forward pass, behind the real samples."""
        if not self._classes:
            return
        draws, self._added = self._draw(strategy, len(strategy.mb_y))
        if self.layer_name is not None:
            self._join_layer(strategy, self.layer_name, draws, self._added)
            return
        tasks, labels = self._added.unbind(1)
        batch = self._real_batch = strategy.mbatch
        added = [draws, labels, tasks][: len(batch)]
        strategy.mbatch = [torch.cat([a, b.to(a)]) for a, b in zip(batch, added)]

    def _join_layer(
        self, strategy: Strategy, name: str, draws: Tensor, keys: Tensor
    ) -> None:
        """Add a detached copy of the layer's output to it, and then the draws.

        The layers below see new samples alone. A loss against old classes would teach
        them to move every input away from those, so only the copy meets old classes.
        """
        model = unwrap(strategy.model)
        heads = [m for m in model.modules() if isinstance(m, MultiTaskModule)]
        real_keys = torch.zeros_like(keys)
        real_keys[:, 0] = strategy.mb_task_id if heads else 0
        real_keys[:, 1] = strategy.mb_y
        self._added = torch.cat([real_keys, keys])
        tasks = self._added[:, 0]

        def add_rows(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return torch.cat([output, output.detach(), draws.to(output)])

        def add_tasks(module: nn.Module, inputs: Any) -> Any:
            if len(inputs) == 2 and getattr(inputs[1], "shape", ()) == (len(draws),):
                is_above = len(inputs[0]) > len(draws)
                return (inputs[0], torch.cat([inputs[1], tasks])) if is_above else None
            return None

        self._hooks = [head.register_forward_pre_hook(add_tasks) for head in heads]
        self._hooks.append(find_layer(model, name).register_forward_hook(add_rows))

    def _offset(self, strategy: Strategy, logits: Tensor, y: Tensor) -> Tensor | None:
        """With a layer, the loss that reaches below it leaves old classes out."""
        offset = super()._offset(strategy, logits, y)
        if offset is None or self.layer_name is None or self._replaying:
            return offset
        absent = class_table(dict.fromkeys(self._absent, True), False, logits)
        own = torch.arange(logits.shape[1], device=y.device) == y[:, None]
        return offset.masked_fill(absent[head_rows(strategy, absent)] & ~own, -math.inf)

    def _draw(self, strategy: Strategy, count: int) -> tuple[Tensor, Tensor]:
        if self._on_device is None:
            device = device_of(strategy)
            mixtures = [model.mixture for model in self._classes.values()]
            keys = [key for key, m in zip(self._classes, mixtures) for _ in m.weights]
            whole = gaussians.Mixture(
                *(t.to(device) for t in gaussians.joined(mixtures))
            )
            self._on_device = whole, torch.tensor(keys, device=device)
        whole, keys_of_parts = self._on_device
        rank, ranks = DistributedHelper.rank, DistributedHelper.world_size
        draws, parts = gaussians.draw(
            whole, count * ranks
        )  # ranks may share their seed
        return (
            draws[rank::ranks].view(count, *self._shape),
            keys_of_parts[parts[rank::ranks]],
        )

    @runs_first
    def after_forward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Take the draws out of the batch and the output again."""
        self._end_forward(strategy)
        if self._added is not None:
            output, sizes = strategy.mb_output, [len(strategy.mb_y), len(self._added)]
            if len(output) != sum(sizes):
                raise ValueError(
                    f"the draws that joined layer {self.layer_name!r} did not reach "
                    f"the output: it must run once, on the whole batch, outside "
                    f"torch.compile"
                )
            strategy.mb_output, self._added_output = output.split(sizes)
        super().after_forward(strategy)

    def _end_forward(self, strategy: Strategy) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._real_batch is not None:
            strategy.mbatch, self._real_batch = self._real_batch, None

    @runs_first
    def before_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Add the loss of the added rows, which weigh as much as real samples."""
        super().before_backward(strategy)
        if self._added is not None and self._added_output is not None:
            count, batch = len(strategy.mb_y), strategy.mbatch
            self._replaying, criterion = True, criterion_of(strategy)
            for keys, output in zip(
                self._added.split(count), self._added_output.split(count)
            ):
                tasks, labels = keys.unbind(1)
                strategy.mbatch = [None, labels, tasks]
                loss = shaped_loss(strategy, criterion, output, labels)
                strategy.loss = strategy.loss + loss
            strategy.mbatch, self._replaying = batch, False
        self._added = self._added_output = None

    def before_eval(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Clear up after a forward pass that raised."""
        super().before_eval(strategy)
        self._end_forward(strategy)

    # ------------------------------------------------------------------ fitting

    def _read(self, strategy: Strategy, data: Any) -> Tensor:
        """The inputs of ``data``, or the layer's outputs, on the CPU."""
        if self.layer_name is not None:
            return observe(
                strategy, data, lambda seen: seen.layer.cpu(), self.layer_name
            )
        reader = BatchReader(strategy, data)
        with borrowed(strategy):
            batches = [reader.load(indices) for indices in reader.chunks()]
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

    def _remember(self, strategy: Strategy) -> None:
        data, classes = whole_task(strategy.experience).dataset, dict(self._classes)
        for key, indices in group_indices(
            classes_needed_by(self, strategy, data)
        ).items():
            with own_randomness(seed=0):
                classes[key] = self._fit_class(strategy, data, indices, key)
        self._set_contents(from_all_ranks(classes)[0])

    def _fit_class(
        self, strategy: Strategy, data: Any, indices: list[int], key: TaskClass
    ) -> _ClassModel:
        """A returning class is fitted to its new samples, and draws for the old."""
        old = self._classes.get(key)
        total = len(indices) + (old.samples if old else 0)
        share = min(1, _MOST_SAMPLES / total)
        chosen = torch.randperm(len(indices))[: max(1, round(share * len(indices)))]
        values = self._read(
            strategy, data.subset([indices[i] for i in chosen.sort()[0].tolist()])
        )
        if self._classes and list(values.shape[1:]) != self._shape:
            raise ValueError(
                f"the Gaussians are of shape {self._shape}, "
                f"and the samples {list(values.shape[1:])}"
            )
        self._shape, samples = list(values.shape[1:]), values.flatten(1).float()
        if not samples.isfinite().all():
            raise ValueError(f"class {key[1]} has samples that are not finite")
        if old:
            draws, _ = gaussians.draw(old.mixture, max(1, round(share * old.samples)))
            samples = torch.cat([samples, draws])
        if total < gaussians.smallest_part(self.rank):
            warnings.warn(
                f"class {key[1]} has {total} samples, too few for its Gaussian to hide "
                f"them: rank={self.rank} needs {gaussians.smallest_part(self.rank)}",
                stacklevel=2,
            )
        return _ClassModel(gaussians.fit(samples, self.parts, self.rank), total)

    def _contents(self) -> Any:
        return self._classes

    def _set_contents(self, contents: Any) -> None:
        self._classes, self._on_device = contents, None

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> dict[str, Any]:
        """The Gaussians, as tensors and plain values."""
        classes = [
            {"task": task, "label": label, "samples": samples, **mixture._asdict()}
            for (task, label), (mixture, samples) in self._classes.items()
        ]
        own = {"layer_name": self.layer_name, "rank": self.rank, "shape": self._shape}
        return {
            **stamp("GaussianReplayPlugin"),
            **own,
            "classes": classes,
            "parts": self._parts,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned, which had this layer and rank."""
        check_stamp(state, "GaussianReplayPlugin")
        for key in "layer_name", "rank":
            if state[key] != getattr(self, key):
                raise ValueError(
                    f"the state is for {key}={state[key]!r}, not {getattr(self, key)!r}"
                )
        classes = {}
        for stored in state["classes"]:
            mixture = gaussians.Mixture(
                *(stored[f].cpu() for f in gaussians.Mixture._fields)
            )
            classes[stored["task"], stored["label"]] = _ClassModel(
                mixture, stored["samples"]
            )
        self._set_contents(classes)
        self._shape, self._parts, self._counts = (
            list(state["shape"]),
            state["parts"],
            {},
        )

    def __getstate__(self) -> dict[str, Any]:
        # As a state_dict, so that a pickle names none of the private classes.
        return {**vars(self), "_classes": self.state_dict(), "_on_device": None}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self.__dict__.update(pickled)
        self.load_state_dict(pickled["_classes"])
        self._counts = pickled["_counts"]
