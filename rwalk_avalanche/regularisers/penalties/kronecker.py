"""The penalty of a whole model: a block for each factored layer, and a diagonal."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._base.parameters import as_real, named_parameters, tracked
from ..._stored.states import State
from ...curvature.kronecker import Estimate, LayerFisher
from ...curvature.layers import Layer, layers_of
from .blocks import Block, joined, merged, task_term
from .diagonal import DiagonalPenalty, Penalty
from .flat_buffers import Gradients, Move, Scalar, grew, leading, rearrange
from .held_layer import HeldLayer
from .stack import LayerStack, stacks_of

# The weight of S / max S. Below the head the factors hold better, and a strong score
# only blocks new tasks. On the head it keeps old rows from fitting a few exemplars.
_SCORE_WEIGHT, _HEAD_SCORE_WEIGHT = 0.1, 10.0


class KroneckerPenalty(Penalty):
    """Σ tr(G·ΔW·A·ΔWᵀ) over the factored layers, plus a diagonal penalty.

    :ivar blocks: by name of layer.
    :ivar rest: holds the parameters that are in no block.
    :ivar rest_fisher: their Fisher without the score, to which later tasks add.
    :ivar task_weight: what each task's term has been multiplied by.
    """

    kind = "kronecker"

    def __init__(self) -> None:
        self.blocks: dict[str, Block] = {}
        self.rest = DiagonalPenalty()
        self.rest_fisher: dict[str, Tensor] = {}
        self.task_weight = 1.0
        self.bind({}, None)

    @property
    def anchor(self) -> Mapping[str, Tensor]:
        anchors = dict(self.rest.anchor)
        for block in self.blocks.values():
            anchors.update(zip(block.names, block.parts(block.anchor)))
        return anchors

    @property
    def diagonal_part(self) -> Penalty:
        return self.rest

    def diagonal(self, name: str) -> Tensor:
        for block in self.blocks.values():
            if name in block.names:
                return block.parts(block.diagonal())[
                    block.names.index(name)
                ].contiguous()
        return self.rest.diagonal(name)

    def fisher(self) -> dict[str, Tensor]:
        """Compute the diagonal of Ω without the score, by parameter name."""
        fisher = {name: values.clone() for name, values in self.rest_fisher.items()}
        for block in self.blocks.values():
            parts = block.parts(block.fisher_diagonal())
            fisher.update(zip(block.names, map(Tensor.contiguous, parts)))
        return fisher

    def _layers_in(self, model: nn.Module) -> dict[str, Layer]:
        """Find the layers that have a block. One that was removed may come back."""
        if not self.blocks:
            return {}
        layers, weights = layers_of(model, self.blocks), named_parameters(model)
        for name, block in self.blocks.items():
            if name not in layers and block.names[0] in weights:
                raise ValueError(
                    f"the Kronecker penalty holds the layer {name!r}, which is now "
                    f"of a kind that cannot be factored: start a new regulariser"
                )
        known = ((name, layer) for name, layer in layers.items() if name in self.blocks)
        return {name: layer for name, layer in known if self.blocks[name].fits(layer)}

    def held_names(self, model: nn.Module) -> list[str]:
        layers, names = self._layers_in(model), _names_by_id(model)
        held = self.rest.held_names(model)
        for name, block in self.blocks.items():
            if name in layers:
                held += [names[id(p)] for p in layers[name].parameters]
            else:
                held += block.names
        return held

    def rearrange(
        self, model: nn.Module, moves: Sequence[Move], forgotten: Collection[str]
    ) -> None:
        self.rest.rearrange(model, moves, forgotten)
        rearrange(self.rest_fisher, moves, forgotten)
        by_weight = {block.names[0]: block for block in self.blocks.values()}
        self.blocks = {
            name: block
            for name, block in self.blocks.items()
            if block.names[0] not in forgotten
        }
        names = _names_by_id(model)
        for name, layer in layers_of(model).items():
            stored = [names[id(parameter)] for parameter in layer.stored]
            parts = [
                (move.start, by_weight[move.source])
                for move in moves
                if move.target == stored[0] and move.source in by_weight
            ]
            if parts and name in self.blocks:
                parts.append((0, self.blocks[name]))
            if parts and (block := joined(parts, layer, stored)):
                self.blocks[name] = block

    # ------------------------------------------------------------------ a step

    def bind(self, parameters: Mapping[str, Tensor], model: nn.Module | None) -> None:
        self._parameters = parameters
        self._rest_places = [
            i for i, n in enumerate(parameters) if n in self.rest.anchor
        ]
        self.rest.bind(
            {n: p for n, p in parameters.items() if n in self.rest.anchor}, model
        )
        self.held_layers: dict[str, HeldLayer] = {}
        self._ids: list[int] = []  # of the model's parameters, in the same order
        self._steps: list[HeldLayer | LayerStack] = []
        if model is None:
            return
        for name, layer in self._layers_in(model).items():
            self.blocks[name] = self.blocks[name].to(layer.weight)
            self.held_layers[name] = HeldLayer(self.blocks[name], layer)
        weights = named_parameters(model)
        self._ids = [id(weights.get(name)) for name in parameters]

    def _make_steps(self) -> list[HeldLayer | LayerStack]:
        """Stack the plain layers. One with adapters has its own, cheaper way."""
        layers = self.held_layers.values()
        adapted = [held for held in layers if held.layer.lora is not None]
        return [*adapted, *stacks_of(h for h in layers if h.layer.lora is None)]

    def displaced_names(self) -> set[str]:
        displaced = {
            id(parameter)
            for held in self.held_layers.values()
            if held.change(held.layer.adapters()).any()
            for parameter in held.parameters
        }
        names = {
            name for name, key in zip(self._parameters, self._ids) if key in displaced
        }
        return names | self.rest.displaced_names()

    def add_gradient(self, gradients: Gradients, weight: Scalar) -> Scalar:
        of_rest = [gradients[place] for place in self._rest_places] if gradients else []
        value = self.rest.add_gradient(of_rest, weight)
        if not self.held_layers:
            return value
        by_id = {key: g for key, g in zip(self._ids, gradients) if g is not None}
        self._steps = self._steps or self._make_steps()
        device = next(iter(self.held_layers.values())).block.anchor.device
        with torch.autocast(device.type, enabled=False):
            values = [step.add_gradient(by_id, weight) for step in self._steps]
        value = value + torch.stack(values).sum()
        return value.item() if isinstance(value, Tensor) and value.is_cpu else value

    def value(self, model: nn.Module) -> float:
        other = KroneckerPenalty()
        other.blocks = dict(self.blocks)
        other.bind({}, model)
        return float(other.add_gradient((), 0)) + self.rest.value(model)

    # ------------------------------------------------------------------ a task ends

    def with_task(
        self,
        model: nn.Module,
        fisher: Estimate,
        score: Mapping[str, Tensor],
        *,
        task_weight: float,
        scale: float = 1,
    ) -> KroneckerPenalty:
        """Make a new penalty, anchored at the model's weights, with this Fisher too.

        :param score: S / max S by parameter name. It replaces the earlier one.
        :param task_weight: of each task's term from now on, the earlier ones too.
        :param scale: turns this Fisher into its task's term.
        """
        result, names = KroneckerPenalty(), _names_by_id(model)
        result.task_weight, change = task_weight, task_weight / self.task_weight
        weight = task_weight * scale
        layers = layers_of(model, self.blocks)
        for name, old in self.blocks.items():
            result.blocks[name] = replace(old, outputs=old.outputs.scaled(change))
        for name, layer in layers.items():
            stored = [names[id(parameter)] for parameter in layer.stored]
            earlier, new = result.blocks.pop(name, None), fisher.layers.get(name)
            if block := _next_block(layer, stored, earlier, new, weight, score):
                result.blocks[name] = block
        factored = (layer for name, layer in layers.items() if name in result.blocks)
        inside = {names[id(p)] for layer in factored for p in layer.parameters}
        inside.update(name for block in result.blocks.values() for name in block.names)
        others = as_real(tracked(model, self.rest.anchor)).items()
        others_by_name = {
            name: p
            for name, p in others
            if name not in inside or name in self.rest.anchor
        }
        result.rest = DiagonalPenalty.from_state(self.rest.state_dict())
        result.rest_fisher = {n: change * f for n, f in self.rest_fisher.items()}
        score = {name: values for name, values in score.items() if name not in inside}
        result._add_to_rest(others_by_name, fisher.diagonal, weight, score)
        return result

    def _add_to_rest(
        self,
        parameters: Mapping[str, Tensor],
        fisher: Mapping[str, Tensor],
        weight: float,
        score: Mapping[str, Tensor],
    ) -> None:
        self.rest.bind(parameters, None)
        for name in parameters:
            total = torch.zeros_like(self.rest.anchor[name])
            earlier = self.rest_fisher.get(name)
            if earlier is not None and grew(earlier.shape, total.shape):
                leading(total, earlier).copy_(earlier)
            self.rest_fisher[name] = total.add_(fisher.get(name, 0), alpha=weight)
        self.rest.consolidate(
            (n, self.rest_fisher[n] + _SCORE_WEIGHT * score.get(n, 0))
            for n in parameters
        )
        self.rest.bind({}, None)

    # ------------------------------------------------------------------ saving

    def state_dict(self) -> State:
        blocks = {name: block.as_data() for name, block in self.blocks.items()}
        parts = {"blocks": blocks, "rest_fisher": self.rest_fisher}
        copies = tree_map_only(Tensor, Tensor.clone, parts)
        return {
            "kind": self.kind,
            **copies,
            "rest": self.rest.state_dict(),
            "task_weight": self.task_weight,
        }

    @classmethod
    def from_state(cls, state: State) -> KroneckerPenalty:
        penalty = cls()
        stored = state["blocks"], state["rest_fisher"]
        blocks, penalty.rest_fisher = tree_map_only(Tensor, Tensor.clone, stored)
        penalty.blocks = {name: Block.from_data(data) for name, data in blocks.items()}
        penalty.rest = DiagonalPenalty.from_state(state["rest"])
        penalty.task_weight = state["task_weight"]
        return penalty


def _names_by_id(model: nn.Module) -> dict[int, str]:
    return {id(parameter): name for name, parameter in named_parameters(model).items()}


def _next_block(
    layer: Layer,
    names: list[str],
    earlier: Block | None,
    fisher: LayerFisher | None,
    weight: float,
    score: Mapping[str, Tensor],
) -> Block | None:
    """Add a task to a layer's block. A layer that has shrunk starts afresh."""
    earlier = earlier.to(layer.weight) if earlier and earlier.fits(layer) else None
    terms = []
    if earlier:
        terms.append((earlier.outputs, earlier.inputs))
    if fisher:
        terms.append(task_term(fisher, weight))
    if not (factors := merged(terms, layer)):
        return None
    is_head = any(term.is_head for term in (earlier, fisher) if term)
    scores = _score_of(layer, [score.get(name) for name in names])
    if scores is not None:
        scores *= _HEAD_SCORE_WEIGHT if is_head else _SCORE_WEIGHT
    anchor, shape = _finite_anchor(layer, earlier), list(layer.weight.shape)
    return Block(*factors, anchor, scores, names, shape, layer.is_transposed, is_head)


def _finite_anchor(layer: Layer, earlier: Block | None) -> Tensor:
    """Take W as the new W* wherever it is finite."""
    matrix = layer.matrix()
    fallback = torch.zeros_like(matrix)
    if earlier is not None:
        leading(fallback, earlier.anchor).copy_(earlier.anchor)
    return matrix.where(matrix.isfinite(), fallback)


def _score_of(layer: Layer, scores: list[Tensor | None]) -> Tensor | None:
    """Give the layer's score as a matrix. That of a LoRA adapter does not count."""
    weight, bias = scores[0], scores[1] if layer.bias is not None else None
    if weight is None:
        return None
    if layer.bias is not None and bias is None:  # it is frozen
        bias = weight.new_zeros(layer.bias.shape)
    return layer.as_matrix(weight, bias)
