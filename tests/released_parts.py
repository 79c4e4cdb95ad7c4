"""What the fixtures of release 0.2.0 hold, and what public names show of each."""

import torch
from helpers import Saving, mlp

import rwalk_avalanche as rw


def plugins():
    return {
        "rwalk": rw.RWalkPlugin("auto", 0.7, 3),
        "pi": rw.PathIntegralPlugin(0.02),
        "gaussians": rw.GaussianReplayPlugin(1, 2),
        "replay": rw.ExemplarReplayPlugin(
            2, rw.EntropySelectionStrategy(seed=3), "pooled", repeats="auto"
        ),
        "mask": rw.LossMaskPlugin("single"),
        "in memory": rw.InMemoryPlugin(torch.tanh, steps=5),
        "saving": Saving(),
    }


def metrics(rwalk):
    return {
        "measures": rw.rwalk_metrics(head="single")[0],
        "capacity": rw.capacity_metrics(rwalk)[0],
    }


def shown(part):
    if hasattr(part, "importance"):
        torch.manual_seed(5)
        names = [n for n in ("importance", "fisher", "score") if hasattr(part, n)]
        return [*(getattr(part, n) for n in names), part.penalty(), part.penalty(mlp())]
    if isinstance(part, rw.GaussianReplayPlugin):
        return part.state_dict()["classes"]
    if isinstance(part, rw.ExemplarReplayPlugin):
        return [[x, int(y)] for x, y, _ in part.storage_policy.buffer]
    if isinstance(part, rw.LossMaskPlugin):
        return part.state_dict()["tasks"]
    return part.result() if hasattr(part, "result") else []
