"""From a configuration to one of Avalanche's strategies, with its model and plugins."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from avalanche.training import DER, ER_ACE, Naive
from avalanche.training import plugins as stock
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from .. import (
    ConvSOAP,
    EWCPlusPlusPlugin,
    ExemplarReplayPlugin,
    GaussianReplayPlugin,
    InMemoryPlugin,
    LossMaskPlugin,
    PathIntegralPlugin,
    RWalkPlugin,
    SolvedHeadPlugin,
    random_shift_flip,
    random_warp,
)
from .config import OWN_MEMORY, Config
from .data import Data
from .icarl import Distillation, NearestMean
from .models import TaskHeads, build_model
from .peers import GrowingMemory, SteadyLwF
from .workers import Progress


def _small_shift(images: Tensor) -> Tensor:
    return random_shift_flip(images, max(1, images.shape[-1] // 14), flip=False)


AUGMENTATIONS: dict[str, Any] = {
    "none": None,
    "shift": _small_shift,
    "shift-flip": random_shift_flip,
    "warp": random_warp,
}


class CosineRate(SupervisedPlugin):
    """Lowers the learning rate from ``rate`` to zero over each task."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def before_training_epoch(
        self, strategy: SupervisedTemplate, **kwargs: Any
    ) -> None:
        for group in strategy.optimizer.param_groups:
            group["lr"] = group["initial_lr"] = self.rate
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR
        self._schedule = schedule(strategy.optimizer, len(strategy.dataloader))

    def after_update(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._schedule.step()


class StepCounter(SupervisedPlugin):
    """Calls a function after each training step."""

    def __init__(self, on_step: Progress) -> None:
        super().__init__()
        self.on_step, self.in_trials = on_step, False

    def after_training_iteration(
        self, strategy: SupervisedTemplate, **kwargs: Any
    ) -> None:
        self.on_step()


def _regulariser(config: Any) -> list[SupervisedPlugin]:
    windowed = config.strength, config.alpha, config.delta_t
    eps = {} if config.eps is None else {"eps": config.eps}
    makers = {
        "rwalk": partial(RWalkPlugin, *windowed, fisher=config.fisher, **eps),
        "ewc": partial(EWCPlusPlusPlugin, *windowed, fisher=config.fisher),
        "pi": partial(PathIntegralPlugin, config.strength, **eps),
        "builtin": partial(stock.RWalkPlugin, *windowed),
        "lwf": partial(SteadyLwF, config.strength),
    }
    return [makers[config.method]()] if config.method in makers else []


def _memory(config: Any, benchmark: Any) -> list[SupervisedPlugin]:
    if config.method in OWN_MEMORY:
        gdumb = [stock.GDumbPlugin()] if config.method == "gdumb" else []
        return [*gdumb, GrowingMemory(config.exemplars, benchmark.train_stream)]
    if not config.exemplars:
        return [GaussianReplayPlugin()] if config.gaussians else []
    replay = ExemplarReplayPlugin(
        config.exemplars, config.selection, config.mixing, repeats=config.repeats
    )
    return [replay, NearestMean(replay)] if config.is_icarl else [replay]


def _optimizer(config: Config, model: torch.nn.Module) -> torch.optim.Optimizer:
    if config.optimizer == "soap":
        return ConvSOAP(model.parameters(), config.lr)
    return torch.optim.Adam(model.parameters(), config.lr, fused=True)


def make_strategy(
    config: Config,
    data: Data,
    benchmark: Any,
    on_step: Progress,
    metrics: Sequence[Any] = (),
) -> SupervisedTemplate:
    """A new strategy, with a model drawn from torch's current random state."""
    model: Any = build_model(config.model, data.x.shape[1:], data.classes)
    model.bf16, augment = config.bf16, AUGMENTATIONS[config.augment]
    kind: Any = {"er-ace": ER_ACE, "der++": partial(DER, alpha=config.strength)}.get(
        config.method, Naive
    )
    if kind is not Naive:  # it adds stored samples after the batch is augmented
        model.augment, augment = augment, None
    if config.has_task_heads:  # built beforehand: the built-in fails on a new head
        model = TaskHeads(model)
        for experience in benchmark.train_stream:
            avalanche_model_adaptation(model, experience)
    model = model.to(config.device, memory_format=torch.channels_last)

    plugins = [*_regulariser(config), *_memory(config, benchmark)]
    plugins += [SolvedHeadPlugin()] if config.solved_head else []
    has_own_loss = kind is not Naive or config.is_icarl or config.has_task_heads
    if not has_own_loss and config.method != "joint":
        plugins.append(LossMaskPlugin(config.head))
    # The data has been loaded under the runner's own limit.
    plugins.append(InMemoryPlugin(augment, steps=config.steps, max_bytes=2**62))
    plugins += [CosineRate(config.lr)] if config.schedule == "cosine" else []
    return kind(
        model=model,
        optimizer=_optimizer(config, model),
        criterion=Distillation() if config.is_icarl else torch.nn.CrossEntropyLoss(),
        train_mb_size=config.batch_size,
        eval_mb_size=256,
        device=config.device,
        plugins=[*plugins, StepCounter(on_step)],
        evaluator=stock.EvaluationPlugin(list(metrics), collect_all=False),
    )
