"""What arrives in Avalanche's loggers, and in ours."""

import io
import pickle

import numpy as np
import pytest
import torch
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.logging import InteractiveLogger, TensorboardLogger, TextLogger
from avalanche.training.plugins import EvaluationPlugin
from helpers import benchmark, strategy
from sample_files import log, rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rwalk_avalanche import (
    TidyCSVLogger,
    average_accuracy,
    average_incremental_accuracy,
    backward_transfer,
    forgetting,
    rwalk_metrics,
)


def test_every_logger_gets_the_values(tmp_path, capsys):
    text, board, data = io.StringIO(), TensorboardLogger(tmp_path), benchmark()
    loggers = [
        TextLogger(text),
        InteractiveLogger(),
        board,
        TidyCSVLogger(tmp_path / "m"),
    ]
    metrics = rwalk_metrics([1, 1, 1]) + accuracy_metrics(epoch=True)
    s = strategy(evaluator=EvaluationPlugin(metrics, loggers=loggers))
    for experience in data.train_stream:
        s.train(experience)
        s.eval(data.test_stream)
    board.writer.flush()
    events, printed = EventAccumulator(str(tmp_path)).Reload(), capsys.readouterr().out
    matrix = metrics[0].matrix()
    for measure, expected in {
        "AverageAccuracy": {14 * k: average_accuracy(matrix, k) for k in (1, 2, 3)},
        "AverageIncrementalAccuracy": {
            14 * k: average_incremental_accuracy(matrix, k) for k in (1, 2, 3)
        },
        "BackwardTransfer": {14 * k: backward_transfer(matrix, k) for k in (2, 3)},
        "AverageForgetting": {14 * k: forgetting(matrix, k) for k in (2, 3)},
        "Intransigence": {14 * k: 1 - matrix[k - 1][-1] for k in (1, 2, 3)},
    }.items():
        name = f"{measure}/eval_phase/test_stream"
        assert {e.step: e.value for e in events.Scalars(name)} == pytest.approx(
            expected
        )
        logged = [row for row in rows(tmp_path / "m") if row["metric"] == name]
        assert {int(row["step"]): float(row["value"]) for row in logged} == expected
        for value in expected.values():
            line = f"{name} = {value:.4f}"
            assert line in text.getvalue() and line in printed
    assert sum("Top1_Acc_Epoch" in row["metric"] for row in rows(tmp_path / "m")) == 6


def test_scalars_of_any_type_are_kept_and_names_stay_text(tmp_path):
    path = tmp_path / "new" / "log.csv"
    values = dict(
        a=1, b=np.float32(0.5), c=torch.tensor([2.0]), d={"e": 3}, f=torch.ones(2)
    )
    log(TidyCSVLogger(path), **values, g="text", **{'=λ,"x"': 4})
    found = {row["metric"]: float(row["value"]) for row in rows(path)}
    assert found == {"a": 1, "b": 0.5, "c": 2, "d/e": 3, '\'=λ,"x"': 4}


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: text.rstrip(),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    ],
)
def test_appends_on_resume(tmp_path, resave):
    path = tmp_path / "log.csv"
    first = TidyCSVLogger(path)
    log(first, a=1)
    path.write_bytes(resave(path.read_bytes()))
    log(TidyCSVLogger(path), b=2)
    log(pickle.loads(pickle.dumps(first)), c=3)
    assert [(r["metric"], r["value"]) for r in rows(path)] == list(zip("abc", "123"))


def test_another_file_is_left_alone(tmp_path):
    path = tmp_path / "notes.csv"
    path.write_text("a,b\n1,2")
    with pytest.raises(ValueError, match="notes.csv: it starts with 'a,b'"):
        TidyCSVLogger(path)
    assert path.read_text() == "a,b\n1,2"
