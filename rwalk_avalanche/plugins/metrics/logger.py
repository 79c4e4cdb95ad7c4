"""A CSV logger that keeps every scalar metric."""

from __future__ import annotations

import csv
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from avalanche.evaluation.metric_results import AlternativeValues, MetricValue
from avalanche.logging import BaseLogger

from ..._base.files import csv_text
from ..._stored.pickles import public

# The version comes last, so that a row cut short by a crash can be told by its absence.
_COLUMNS = ["step", "metric", "value", "format_version"]


@public
class TidyCSVLogger(BaseLogger):
    """Appends a row ``step,metric,value,format_version`` for each scalar metric value.

    Rows are on disk as soon as they are logged, and an existing log is continued.

    :param path: the file. Its folder is created if need be.

    Example::

        from avalanche.training.plugins import EvaluationPlugin

        logger = TidyCSVLogger("log.csv")
        evaluator = EvaluationPlugin(rwalk_metrics(), loggers=[logger])
        strategy = make_strategy(evaluator=evaluator)
        strategy.train(benchmark.train_stream[0])
        strategy.eval(benchmark.test_stream)
    """

    def __init__(self, path: str | os.PathLike[str] = "metrics.csv") -> None:
        super().__init__()
        self.path = Path(path).absolute()
        self._rows: list[list[Any]] = []
        self._append()

    def log_single_metric(self, name: str, value: Any, x_plot: int) -> None:
        """Queue one value, if it is a scalar."""
        if isinstance(value, AlternativeValues):
            value = value.best_supported_value(float, int)
        if hasattr(value, "shape") and all(size == 1 for size in value.shape):
            value = value.item()
        if isinstance(value, Real):
            self._rows.append([x_plot, csv_text(name), value, 1])

    def log_metrics(self, metric_values: Sequence[MetricValue]) -> None:
        """Write the scalars among ``metric_values``."""
        super().log_metrics(metric_values)
        if self._rows:
            self._append()

    def _append(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab+") as raw:
            size = raw.tell()
            raw.seek(0)
            header = raw.readline(200).decode("utf-8-sig", "replace").strip()
            if size and header.replace('"', "").split(",") != _COLUMNS:
                raise ValueError(
                    f"cannot append to {self.path}: it starts with {header!r}, not "
                    f"{','.join(_COLUMNS)!r}"
                )
            raw.seek(max(size - 1, 0))
            if raw.read(1) not in (b"", b"\n"):
                raw.write(b"\n")
        with self.path.open("a", encoding="utf-8", newline="") as file:
            rows = self._rows if size else [_COLUMNS, *self._rows]
            csv.writer(file, lineterminator="\n").writerows(rows)
        self._rows = []
