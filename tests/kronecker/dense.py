"""The penalty as one dense Kronecker product for each layer, from a saved state."""

import torch


def dense_factor(matrix, rest):
    return matrix if rest is None else matrix @ matrix.T + torch.diag(rest)


def blocks_of(holder, place=0):
    return holder.state_dict()["penalties"][place]["blocks"]


def product(block):
    """Ω over the entries of W, row by row, without the score."""
    sides = (dense_factor(*block[side]).contiguous() for side in ("outputs", "inputs"))
    return torch.kron(*sides)


def matrix_of(layer):
    """W, differentiable, with any LoRA change added by peft itself."""
    base = getattr(layer, "base_layer", layer)
    weight = base.weight
    if base is not layer and not layer.merged:
        weight = weight + sum(map(layer.get_delta_weight, layer.active_adapters))
    weight = weight.T if type(base).__name__ == "Conv1D" else weight.flatten(1)
    return weight if base.bias is None else torch.cat([base.bias[:, None], weight], 1)


def value(state, model):
    """One penalty of a state's list, at the model's weights."""
    model = getattr(model, "get_base_model", lambda: model)()
    total = 0
    for name, block in state["blocks"].items():
        height, width = block["anchor"].shape
        change = matrix_of(model.get_submodule(name))[:height, :width] - block["anchor"]
        total += change.flatten() @ product(block) @ change.flatten()
        if block["score"] is not None:
            total += (block["score"] * change.square()).sum()
    for name, anchor in state["rest"]["anchor"].items():
        root = state["rest"]["sqrt_importance"][name]
        total += (root * (model.get_parameter(name) - anchor)).square().sum()
    return total
