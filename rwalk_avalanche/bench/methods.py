"""From a configuration to a strategy with its model and plugins."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins import RWalkPlugin as BuiltInRWalkPlugin

from .. import (
    EWCPlusPlusPlugin,
    ExemplarReplayPlugin,
    LossMaskPlugin,
    PathIntegralPlugin,
    RWalkPlugin,
)
from .config import Config
from .icarl import Distillation
from .models import TaskHeads, build_model
from .strategy import SlicingNaive
from .streams import Split


def _plugins(config: Any) -> list[Any]:
    plugins: list[Any] = []
    windowed = config.strength, config.alpha, config.delta_t
    if config.method == "rwalk":
        plugins.append(RWalkPlugin(*windowed, fisher=config.fisher))
    elif config.method == "ewc":
        plugins.append(EWCPlusPlusPlugin(*windowed, fisher=config.fisher))
    elif config.method == "pi":
        plugins.append(PathIntegralPlugin(config.strength))
    elif config.method == "builtin":
        plugins.append(BuiltInRWalkPlugin(*windowed))
    if config.exemplars:
        replay = ExemplarReplayPlugin(
            config.exemplars, config.selection, config.mixing, repeats=config.repeats
        )
        plugins.append(replay)
    if not (config.is_icarl or config.has_task_heads or config.method == "joint"):
        plugins.append(LossMaskPlugin(config.head))
    return plugins


def make_strategy(
    config: Config, split: Split, metrics: Sequence[Any] = ()
) -> SlicingNaive:
    """A new strategy, with a model drawn from torch's current random state."""
    network = build_model(config.model, split.x.shape[1:], int(split.y.max()) + 1)
    model: Any = network
    if config.has_task_heads:  # built beforehand: the built-in fails on a new head
        model = TaskHeads(network)
        for experience in split.benchmark.train_stream:
            avalanche_model_adaptation(model, experience)
    model = model.to(config.device, memory_format=torch.channels_last)
    strategy = SlicingNaive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), config.lr, fused=True),
        criterion=Distillation() if config.is_icarl else torch.nn.CrossEntropyLoss(),
        train_mb_size=config.batch_size,
        eval_mb_size=256,
        device=config.device,
        plugins=_plugins(config),
        evaluator=EvaluationPlugin(list(metrics), collect_all=False),
    )
    strategy.split, strategy.config = split, config
    return strategy
