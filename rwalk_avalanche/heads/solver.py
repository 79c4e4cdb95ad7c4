"""The life of a solved head, under a plugin and in a plain loop alike."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import ranks
from .._base.checksums import tensors_checksum
from .._base.parameters import find_layer, mark_as_solved, unwrap
from .._base.samples import Samples
from .._stored.pickles import Attributes, VersionedPickle
from .._stored.states import State, format_header, upgraded
from .backbone import (
    backbone_tensors,
    features_and_labels,
    features_then_and_now,
    head_name,
)
from .statistics import ClassStatistics, FeatureSums

_HIDDEN = -1e4  # the bias of an output that is not to win. Half precision can hold it.
# A task trains from solved rows whose classes' means have at most this logit. The
# discriminant's own are far larger, and a new class would meet them with a huge loss.
_TRAINING_LOGIT = 5.0


class HeadSolver:
    """Keeps the class statistics, and the backbone whose features they describe.

    :ivar classes: those in the loss of the open task, or None between tasks.
    """

    def __init__(self, layer_name: str | None) -> None:
        self.layer_name = layer_name
        self.statistics: ClassStatistics | None = None
        self.classes: list[int] | None = None
        self._backbone: dict[str, Tensor] = {}  # copies, on the CPU
        self._checksum = ""  # of those. A state has it in their place.

    def head_of(self, model: nn.Module) -> Any:
        """Find the head, and tell the regularisers that it is not theirs to hold."""
        name = head_name(model, self.layer_name)
        mark_as_solved(self, unwrap(model), name)
        return find_layer(model, name)

    def seen_classes(self) -> list[int]:
        """List the classes of the tasks that have ended."""
        if self.statistics is None:
            return []
        return self.statistics.counts.nonzero().flatten().tolist()

    # ------------------------------------------------------------------ a task begins

    @torch.no_grad()
    def begin_task(self, samples: Samples) -> None:
        """Refuse what could not be solved, and note the backbone's weights."""
        head = self.head_of(samples.model)
        if self.statistics and self.statistics.means.shape[1] != head.in_features:
            raise ValueError(
                f"the class statistics have {self.statistics.means.shape[1]} features, "
                f"and the head has {head.in_features}"
            )
        with samples.running():
            _typical_features(samples, head)
        tensors = backbone_tensors(samples.model, head)
        is_loaded = self._checksum and not self._backbone
        if is_loaded and tensors_checksum(tensors.values()) != self._checksum:
            raise ValueError(
                "the loaded class statistics are of other features than this model's: "
                "load the weights that were saved with them before the task begins"
            )
        if self.statistics:  # weights that are new since then count from now
            known = self._backbone
            self._backbone = {
                name: known[name] if _fits(known.get(name), t) else _copy(t)
                for name, t in tensors.items()
            }

    @torch.no_grad()
    def train_on(self, model: nn.Module, classes: Collection[int]) -> None:
        """Make the head predict among these classes, so that the task can validate."""
        head, classes = self.head_of(model), sorted(classes)
        if classes == self.classes:  # an interrupted task goes on
            return
        _check_width(head, classes[-1])
        is_in = torch.zeros_like(head.bias, dtype=torch.bool)
        is_in[classes] = True
        head.bias.masked_fill_(head.bias < _HIDDEN / 2, 0)
        if self.statistics:
            self._write(head, self.statistics, most_logit=_TRAINING_LOGIT)
        head.bias.masked_fill_(~is_in, _HIDDEN)
        self.classes = classes

    def offsets(self, logits: Tensor) -> Tensor:
        """Give what takes all other classes out of the open task's loss."""
        is_out = torch.ones(logits.shape[1], dtype=torch.bool)
        is_out[self.classes] = False
        offsets = torch.zeros(len(is_out)).masked_fill_(is_out, -torch.inf)
        return offsets.to(logits.device, non_blocking=True)

    # ------------------------------------------------------------------ a task ends

    @torch.no_grad()
    def end_task(self, samples: Samples, exemplars: Sequence[Samples] = ()) -> None:
        """Carry the old classes along, add the task's, and write the solved head.

        :param samples: all of the task's. Each rank runs a share.
        :param exemplars: more samples to fit the drift to.
        """
        head = self.head_of(samples.model)
        tensors = backbone_tensors(samples.model, head)
        earlier = {
            name: old.to(tensors[name])
            for name, old in self._backbone.items()
            if _fits(old, tensors.get(name)) and not old.equal(tensors[name].cpu())
        }

        with samples.running():
            origin = _typical_features(samples, head)
        sums = FeatureSums(origin, head.out_features, has_drift=bool(earlier))
        for before, after, labels in features_then_and_now(samples, head, earlier):
            _check_width(head, int(labels.max()))
            sums.add(before, after, labels)
        statistics = sums.statistics()
        if self.statistics:
            old = self.statistics.to(origin)
            if earlier:
                for source in exemplars:
                    for before, after, _ in features_then_and_now(
                        source, head, earlier
                    ):
                        sums.add(before, after, None)
                old = old.carried(sums.drift())
            statistics = old.joined(statistics)
        self.statistics, self.classes = statistics, None
        head.bias.fill_(_HIDDEN)
        self._write(head, statistics)
        self._backbone = {name: _copy(tensor) for name, tensor in tensors.items()}
        self._checksum = tensors_checksum(self._backbone.values())

    def _write(
        self,
        head: nn.Linear,
        statistics: ClassStatistics,
        most_logit: float = torch.inf,
    ) -> None:
        """Put the discriminant in the rows of the classes seen."""
        weights, biases = statistics.discriminant()
        seen = self.seen_classes()
        _check_width(head, seen[-1])
        means = statistics.means[seen].to(weights.device).double()
        own_logit = float(((means * weights).sum(1) + biases).mean())
        scale = most_logit / own_logit if own_logit > most_logit else 1
        head.weight[seen] = (scale * weights).to(head.weight)
        head.bias[seen] = (scale * biases).to(head.bias)

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> State:
        """Give the statistics. An open task needs the earlier backbone too."""
        return {
            **format_header("solved head"),
            "statistics": self.statistics and self.statistics._asdict(),
            "classes": self.classes,
            "backbone": {} if self.classes is None else dict(self._backbone),
            "checksum": self._checksum,
        }

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned."""
        state = upgraded(state, "solved head")
        self.statistics = state["statistics"] and ClassStatistics(**state["statistics"])
        self.classes, self._checksum = state["classes"], state["checksum"]
        self._backbone = {name: t.cpu() for name, t in state["backbone"].items()}


class SolverHolder(VersionedPickle):
    """What the plugin and its plain-loop twin both show of their solver."""

    _pickle_kind = "solved head"
    _solver: HeadSolver

    def state_dict(self) -> State:
        """Give the class statistics, as tensors and plain values."""
        return self._solver.state_dict()

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned. Load the model's weights too."""
        self._solver.load_state_dict(state)

    def _helpers_as_data(self) -> Attributes:
        solver = self._solver
        return {"_solver": {"layer_name": solver.layer_name, **solver.state_dict()}}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        solver = HeadSolver(pickled["_solver"]["layer_name"])
        solver.load_state_dict(pickled["_solver"])
        return {"_solver": solver}


def _typical_features(samples: Samples, head: nn.Linear) -> Tensor:
    """Get the first sample's features, as the first rank has them."""
    pair = samples.load([samples.chunks[0][0]] * 2)
    features = features_and_labels(samples, pair, head)[0][0]
    return ranks.gather(features.cpu())[0].to(features)


def _check_width(head: nn.Linear, largest_label: int) -> None:
    if largest_label >= head.out_features:
        raise ValueError(
            f"cannot solve this head: it has {head.out_features} outputs, and class "
            f"{largest_label} needs {largest_label + 1}"
        )


def _fits(old: Tensor | None, new: Tensor | None) -> bool:
    return old is not None and new is not None and old.shape == new.shape


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
