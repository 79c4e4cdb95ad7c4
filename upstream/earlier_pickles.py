"""For the first patch alone: opening checkpoints of Avalanche's earlier RWalkPlugin."""

from __future__ import annotations

from typing import Any

import torch


def adopt_earlier_state(plugin: Any, old: dict[str, Any]) -> None:
    """Take over θ*, Ω, F and S, so that the next task has the penalty that it had."""
    plugin.__init__(old["ewc_lambda"], old["ewc_alpha"], old["delta_t"])
    if old.get("exp_params") is None:
        return
    # The earlier scores were divided by float32's ε, where ours are by eps.
    rescale = torch.finfo(torch.float32).eps / plugin.eps
    fields = {
        "anchor": ("exp_params", torch.clone),
        "sqrt_importance": ("exp_penalties", lambda omega: omega.nan_to_num().sqrt()),
        "fisher": ("exp_importance", torch.clone),
        "score": ("exp_scores", lambda score: rescale * score.relu()),
    }
    buffers, plugin._state.tasks = plugin._state.buffers, 1
    buffers.fit({name: stored.data for name, stored in old["exp_params"].items()})
    for field, (key, convert) in fields.items():
        buffers.assign(
            field, {n: convert(v.data.detach()) for n, v in old[key].items()}
        )
