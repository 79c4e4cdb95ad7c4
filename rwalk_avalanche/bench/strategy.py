"""Avalanche's Naive, fed by slicing tensors, for a fixed number of steps a task."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator

import torch
from avalanche.training import Naive
from torch import Tensor

from .augment import augment
from .config import Config
from .streams import Split


class SlicingNaive(Naive):
    """Set ``split`` and ``config`` before use. The loop is Avalanche's own."""

    split: Split
    config: Config
    on_step: Callable[[], Any] | None = None
    nearest_mean: Any = None  # predicts on the stream "means"

    def _rows(self, dataset: Any) -> Tensor:
        return torch.tensor(list(dataset.rows), device=self.device)

    def _batch(self, rows: Tensor, augmentation: str = "none") -> list[Tensor]:
        x, y, task = (t.index_select(0, rows) for t in self.split[1:])
        labels = task if self.config.has_task_heads else task.zero_()
        return [augment(x, augmentation), y, labels]

    def make_train_dataloader(self, **kwargs: Any) -> None:
        self.dataloader = self._training_batches(self.adapted_dataset)

    def _training_batches(self, dataset: Any) -> Iterator[list[Tensor]]:
        config, rows = self.config, self._rows(dataset)
        steps = config.steps
        if config.method == "joint":  # as many steps as the tasks get one by one
            steps *= len(self.split.task[rows].unique())
        queue = rows[:0]
        for step in range(steps):
            while len(queue) < config.batch_size:
                shuffled = rows[torch.randperm(len(rows), device=self.device)]
                queue = torch.cat([queue, shuffled])
            if config.schedule == "cosine":
                factor = (1 + math.cos(math.pi * step / steps)) / 2
                self.optimizer.param_groups[0]["lr"] = config.lr * factor
            yield self._batch(queue[: config.batch_size], config.augment)
            queue = queue[config.batch_size :]
            if self.on_step is not None:
                self.on_step()

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        rows = self._rows(self.adapted_dataset)
        self.dataloader = map(self._batch, rows.split(self.eval_mb_size))

    def forward(self) -> Tensor:
        x = self.mb_x
        if self.config.model != "mlp":
            x = x.contiguous(memory_format=torch.channels_last)
        if self.is_eval and self.experience.origin_stream.name == "means":
            return self.nearest_mean(self.model.features(x))
        inputs = (x, self.mb_task_id) if self.config.has_task_heads else (x,)
        if not self.config.bf16:
            return self.model(*inputs)
        with torch.autocast(self.device.type, torch.bfloat16):
            return self.model(*inputs).float()
