"""The matrix of a plain loop, a user's own score, and one test set for all tasks."""

import json
import pickle

import pytest
import torch
from helpers import (
    benchmark,
    benchmark_of,
    blobs,
    dataset,
    mlp,
    noisy,
    strategy,
    through_file,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rwalk_avalanche as rw
from rwalk_avalanche import AccuracyMatrix

GROUPS = (0, 1), (2, 3), (4, 5)
TESTS = [TensorDataset(*blobs(group, seed=1000 + i)) for i, group in enumerate(GROUPS)]
WHOLE = [torch.cat(separate) for separate in zip(*(data.tensors for data in TESTS))]


@pytest.mark.parametrize("head", [None, "single", "multi"])
def test_all_ways_to_evaluate_agree_with_a_count_by_hand(head):
    data = benchmark()
    shared = benchmark_of(shared=[dataset(*WHOLE)]).streams["shared"]
    (metric,), expected = rw.rwalk_metrics(head=head), []
    s = strategy(model=noisy, metrics=[metric])
    separate, split = AccuracyMatrix(head=head), AccuracyMatrix(head=head)
    for k, experience in enumerate(data.train_stream, 1):
        s.train(experience)
        s.eval(data.test_stream), s.eval(shared)
        separate.evaluate(
            s.model.train(), [DataLoader(t, 5, drop_last=True) for t in TESTS[:k]]
        )
        split.evaluate(s.model, TensorDataset(*WHOLE), classes=GROUPS[:k])
        assert s.model.training
        expected.append([])
        for j, (x, y) in enumerate(t.tensors for t in TESTS[:k]):
            low, high = {
                None: (0, 6),
                "single": (0, 2 * k),
                "multi": (2 * j, 2 * j + 2),
            }[head]
            right = s.model.eval()(x)[:, low:high].argmax(1) + low == y
            expected[-1].append(int(right.sum()) / len(y))
    assert separate.matrix() == split.matrix() == expected
    assert metric.matrix() == metric.matrix("shared") == expected


def perplexity(model, data):
    assert not model.training and not torch.is_grad_enabled()
    return data


def scored():
    scores = AccuracyMatrix(perplexity, lower_is_better=True, reference=[None, None, 8])
    for row in [30], [99, 99], [20, 12], [26, 11, 10]:
        scores.evaluate(mlp(), row)
    return scores


def test_a_score_where_lower_is_better_has_positive_measures_for_worse():
    scores = scored()
    assert str(scores) == "perplexity after task 3: A = 15.67, F = 2.5, I = 2"
    assert rw.task_forgetting(scores.matrix()) == [6, -1]
    loaded = AccuracyMatrix(perplexity, lower_is_better=True)
    loaded.load_state_dict(through_file(scores.state_dict()))
    assert (
        rw.forgetting(loaded)
        == rw.forgetting(pickle.loads(pickle.dumps(scores)))
        == 2.5
    )
    with pytest.raises(ValueError, match="the state is for score"):
        AccuracyMatrix().load_state_dict(scores.state_dict())


def test_only_a_file_with_a_score_has_the_second_format(tmp_path):
    paths = [rw.save_result(tmp_path, "Mine", matrix) for matrix in (scored(), [[0.5]])]
    assert [json.loads(path.read_text())["format_version"] for path in paths] == [2, 1]


def test_a_table_shows_a_score_as_it_is_and_in_its_direction(tmp_path):
    rw.save_result(tmp_path, "Mine", scored())
    results = rw.load_results(tmp_path)
    assert "perplexity (lower is better)" in str(results) and " 15.67 " in str(results)
    (row,) = results.to_pandas().itertuples()
    assert (row.forgetting, row.intransigence) == (2.5, 2)


def test_plots_show_a_score_from_the_matrix_its_rows_or_its_file(tmp_path):
    for source in scored(), scored().matrix(), rw.save_result(tmp_path, "A", scored()):
        point = rw.plot_plane(source).axes[0].lines[0].get_xydata()
        assert point.tolist() == [[2.5, 2]]
        label = rw.plot_measures(source).axes[0].get_ylabel()
        assert label == "Average perplexity $A_k$"
        assert rw.plot_matrix(source).axes[0].texts[0].get_text() == "30"
        assert rw.plot_tasks(source).axes[0].get_ylabel() == "perplexity"


def test_a_score_cannot_share_an_axis_with_accuracies():
    with pytest.raises(ValueError, match="different scores"):
        rw.plot_measures({"Mine": scored(), "Other": [[0.5]]})


def test_accuracies_print_in_percent_and_bring_their_head(tmp_path):
    scores, model = AccuracyMatrix(head="multi", reference=[1, 1]), nn.Linear(5, 6)
    nn.init.zeros_(model.weight)
    for k in 1, 2:
        scores.evaluate(model, TESTS[:k])
    assert str(scores) == "Accuracy after task 2: A = 50.0%, F = 0.0%, I = 50.0%"
    stored = rw.load_result(rw.save_result(tmp_path, "Mine", scores))
    assert stored["name"] == "Mine, multi-head" and stored["intransigence"] == 0.5


def diverged():
    model = mlp()
    model[0].bias.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    "model, tests, classes, cause",
    [
        (mlp, TESTS, None, "3 test sets after 0 tasks"),
        (mlp, TESTS[0], None, "pass classes="),
        (mlp, TESTS[0], [[4]], "none of the classes of task 1"),
        (mlp, [TensorDataset(WHOLE[0], WHOLE[0])], None, "give AccuracyMatrix a score"),
        (lambda: nn.Linear(5, 4), TESTS[2:], None, "4 outputs, and class 5"),
        (diverged, TESTS[:1], None, "not finite"),
    ],
)
def test_a_misuse_is_named(model, tests, classes, cause):
    with pytest.raises(ValueError, match=cause):
        AccuracyMatrix().evaluate(model(), tests, classes=classes)
