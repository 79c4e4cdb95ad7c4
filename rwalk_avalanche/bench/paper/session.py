"""The protocol of ``rwalk-bench``: from a configuration to a strategy that is ready."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from avalanche.benchmarks import CLScenario
from avalanche.core import SupervisedPlugin
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate as Strategy
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from ... import (
    ConvSOAP,
    InMemoryPlugin,
    RWalkMetrics,
    random_shift_flip,
    random_warp,
    reference_accuracies,
    rwalk_metrics,
)
from ...results.names import setting_text
from ..engine.plan import Accuracies, Progress, Session
from ..engine.training import DivergedError
from ..methods import build_strategy
from ..rivals import NearestMean
from .config import Config
from .data import Data
from .models import TaskHeads, build_model
from .streams import make_benchmark


def _small_shift(images: Tensor) -> Tensor:
    return random_shift_flip(images, max(1, images.shape[-1] // 14), flip=False)


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor] | None] = {
    "none": None,
    "shift": _small_shift,
    "shift-flip": random_shift_flip,
    "warp": random_warp,
}


@contextmanager
def begin(config: Config, data: Data, on_progress: Progress) -> Iterator[Session]:
    """Make the session of one training."""
    with _environment(config):
        benchmark = make_benchmark(data, config)
        # All ways of predicting are tracked, so that any row can use the checkpoint.
        metrics: dict[str | None, RWalkMetrics] = {
            head: rwalk_metrics(head=head, suffix=head)[0]
            for head in ("single", "multi")
        }
        _seed(config, 0)
        yield Session(
            make_strategy(config, data, benchmark, on_progress, [*metrics.values()]),
            benchmark,
            metrics,
            streams=["test", "means"] if config.is_icarl else ["test"],
            options={"eval_streams": [], "reset_optimizer_state": True},
            loss_mask=config.loss_mask,
            is_resumable=config.entry.can_resume,
            before_task=partial(_seed, config),
        )


def train_reference(
    config: Config, last_only: bool, data: Data, on_progress: Progress
) -> Accuracies:
    """Measure a*_k, for a configuration whose method is ``joint``."""
    with _environment(config):
        benchmark = make_benchmark(data, config)
        return reference_accuracies(
            partial(make_strategy, config, data, benchmark, on_progress),
            benchmark,
            head=config.head,
            last_only=last_only,
            seed=config.seed,
            progress=False,
        )


def make_strategy(
    config: Config,
    data: Data,
    benchmark: CLScenario,
    on_progress: Progress,
    metrics: Sequence[RWalkMetrics] = (),
) -> Strategy:
    """Make a strategy, with a model drawn from torch's current random state."""
    network = build_model(config.model, data.x.shape[1:], data.classes)
    network.bf16 = config.bf16
    model: nn.Module = network
    if config.has_task_heads:  # built beforehand: the built-in fails on a new head
        model = TaskHeads(network)
        for experience in benchmark.train_stream:
            avalanche_model_adaptation(model, experience)
    model.to(config.device).to(memory_format=torch.channels_last)

    batches = InMemoryPlugin(AUGMENTATIONS[config.augment], steps=config.steps)
    plugins = [batches, _StepCounter(partial(on_progress, 1 / config.steps))]
    if config.schedule == "cosine":
        plugins.append(_CosineRate(config.lr))
    if config.optimizer == "soap":
        optimizer: torch.optim.Optimizer = ConvSOAP(model.parameters(), config.lr)
    else:
        optimizer = torch.optim.Adam(model.parameters(), config.lr, fused=True)
    strategy = build_strategy(
        config,
        plugins=plugins,
        masks_loss=not config.has_task_heads,
        model=model,
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=config.batch_size,
        eval_mb_size=256,
        device=config.device,
        evaluator=EvaluationPlugin(list(metrics), collect_all=False),
    )
    if type(strategy) is not Naive:  # one call then augments new and stored samples
        network.augment, batches.augment = batches.augment, None
    for plugin in strategy.plugins:
        if type(plugin) is NearestMean:
            plugin.except_on = "test"  # which scores iCaRL-hb1
    return strategy


class _CosineRate(SupervisedPlugin):
    """Lowers the learning rate from ``rate`` to zero over each task."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def before_training_epoch(self, strategy: Strategy, **kwargs: object) -> None:
        for group in strategy.optimizer.param_groups:
            group["lr"] = group["initial_lr"] = self.rate
        self._schedule = CosineAnnealingLR(strategy.optimizer, len(strategy.dataloader))

    def after_update(self, strategy: Strategy, **kwargs: object) -> None:
        self._schedule.step()


class _StepCounter(SupervisedPlugin):
    """Calls a function after each training step."""

    in_trials = False

    def __init__(self, on_step: Callable[[], object]) -> None:
        super().__init__()
        self.on_step = on_step

    def after_training_iteration(self, strategy: Strategy, **kwargs: object) -> None:
        self.on_step()


def _seed(config: Config, stage: int) -> None:
    """Start each task from its own seed, so that a checkpoint needs no random state."""
    state = np.random.SeedSequence([config.seed, stage]).generate_state(1)
    torch.manual_seed(int(state[0]))


@contextmanager
def _environment(config: Config) -> Iterator[None]:
    """Make the block repeatable and quiet, and name the settings if it diverges."""
    cudnn, threads = torch.backends.cudnn, torch.get_num_threads()
    flags = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    if config.model.endswith("mlp"):
        # The order of a sum depends on the threads. The MLP gains little from them, so
        # one thread makes its result the same for any --jobs.
        torch.set_num_threads(1)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "training diverged")
            # The command has said this once, for the rows that it concerns.
            warnings.filterwarnings("ignore", "rwalk_metrics: a task has one class")
            yield
    except DivergedError as error:
        strength = f" and λ={setting_text(config.strength)}" if config.strength else ""
        raise ValueError(f"{error}, with lr={config.lr:g}{strength}") from None
    finally:
        torch.set_num_threads(threads)
        cudnn.deterministic, cudnn.benchmark = flags
