import warnings

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Cumulative, JointTraining
from helpers import (
    Heads,
    benchmark,
    benchmark_of,
    blobs,
    dataset,
    growing,
    on,
    strategy,
    through_file,
)
from oracle import by_hand

from rwalk_avalanche import average_accuracy, forgetting, rwalk_metrics, task_forgetting

A, F, GAP = (
    f"{name}/eval_phase/test_stream"
    for name in ("AverageAccuracy", "AverageForgetting", "Intransigence")
)
pytestmark = pytest.mark.filterwarnings("ignore:rwalk_metrics")


def watched(data, reference=None, head=None, classes=None, **options):
    """A strategy, its metric, and the true matrix, which fills as it trains."""
    (metric,), truth, order = rwalk_metrics(reference, head=head), [], []

    def measure(s):
        order.append(s.experience.current_experience)
        among = classes or (lambda k, j: range(6))
        truth.append(
            [by_hand(s.model, data.test_stream[j], among(len(order), j)) for j in order]
        )

    s = strategy([on(after_training_exp=measure)], metrics=[metric], **options)
    return s, metric, truth


def whole(s, data, k):
    return s.eval(data.test_stream)


def seen_only(s, data, k):
    return s.eval(data.test_stream[: k + 1])


def one_by_one_backwards(s, data, k):
    return [s.eval(experience) for experience in list(data.test_stream)[::-1]][-1]


def among_other_streams(s, data, k):
    s.eval([*data.valid_stream, *data.test_stream])
    return s.eval(data.train_stream)


@pytest.mark.parametrize(
    "evaluate", [whole, seen_only, one_by_one_backwards, among_other_streams]
)
@pytest.mark.parametrize(
    "options", [{}, dict(cls=Cumulative, criterion=torch.nn.CrossEntropyLoss())]
)
def test_values_however_the_stream_is_evaluated(evaluate, options):
    data = benchmark(each=[14, 5])
    s, metric, truth = watched(data, [0.9, 0.8, 0.7], **options)
    assert s.eval(data.test_stream) == {}
    for k, experience in enumerate(data.train_stream):
        s.train(experience)
        values = evaluate(s, data, k)
        assert values[A] == average_accuracy(truth)
        assert values.get(F) == (forgetting(truth) if k else None)
        assert values[GAP] == [0.9, 0.8, 0.7][k] - truth[k][k]
    assert metric.matrix() == truth
    each = [values[f"TaskForgetting/eval_phase/test_stream/Exp00{j}"] for j in (0, 1)]
    assert each == task_forgetting(truth)
    assert {type(value) for value in values.values()} == {float}
    assert "Intransigence/eval_phase/train_stream" not in values


@pytest.mark.parametrize("one_call", [True, False])
@pytest.mark.parametrize(
    "periodic",
    [
        dict(eval_every=0),
        dict(eval_every=1),
        dict(eval_every=5, peval_mode="iteration"),
    ],
)
def test_periodic_evaluation_fills_the_same_matrix(one_call, periodic):
    data = benchmark()
    s, metric, truth = watched(data, **periodic)
    for part in [data.train_stream] if one_call else data.train_stream:
        values = s.train(part, eval_streams=[data.test_stream, data.valid_stream])
    assert metric.matrix() == truth != metric.matrix("valid")
    assert values[F] == forgetting(truth)


def test_an_evaluation_before_the_last_steps_does_not_count():
    data = benchmark()
    s, metric, _ = watched(data)
    s.plugins.append(on(before_training_epoch=lambda s: s.eval(data.test_stream)))
    assert A in s.train(data.train_stream[0])
    assert metric.matrix() == [[None]]


def test_a_repeated_experience_is_one_task_and_any_order_works():
    data = benchmark()
    s, metric, truth = watched(data)
    with pytest.warns(UserWarning, match="began at experience 2"):
        for k in 2, 0, 1:
            s.train(data.train_stream[k])
            values = s.eval(data.test_stream)
    assert metric.matrix() == truth
    assert (
        values["TaskForgetting/eval_phase/test_stream/Exp002"]
        == task_forgetting(truth)[0]
    )
    s.train(data.train_stream[1])
    s.eval(data.test_stream)
    assert metric.matrix()[:2] == truth[:2] and len(metric.matrix()) == 3


@pytest.mark.parametrize(
    "head, classes",
    [("single", lambda k, j: range(2 * k)), ("multi", lambda k, j: [2 * j, 2 * j + 1])],
)
def test_heads_restrict_the_prediction(head, classes):
    data = benchmark()
    s, metric, truth = watched(data, head=head, classes=classes, eval_every=0)
    s.model[2].bias.data[5] = 9  # a class that would win wherever it is allowed
    s.train(data.train_stream, eval_streams=[data.test_stream])
    assert metric.matrix() == truth and truth[0][0] > 0


def test_padding_of_a_narrow_head_cannot_win():
    data = benchmark([(0, 1), (0, 1, 2)], tasks=[0, 1])
    s, metric, truth = watched(
        data, model=Heads, classes=lambda k, j: range(2 + j), eval_every=0
    )
    s.model.heads.classifiers["0"].classifier.bias.data -= 50
    s.train(data.train_stream, eval_streams=[data.test_stream])
    assert metric.matrix() == truth and truth[1][0] > 0.5


def test_agrees_with_avalanches_accuracy_on_a_growing_head():
    data, metrics = benchmark(), rwalk_metrics() + accuracy_metrics(experience=True)
    s = strategy(model=growing, metrics=metrics)
    s.train(data.train_stream)
    theirs = [v for name, v in s.eval(data.test_stream).items() if "Top1" in name]
    assert metrics[0].matrix()[-1] == pytest.approx(theirs)


def test_online_stream_with_boundaries():
    data, (metric,) = benchmark(), rwalk_metrics()
    s = strategy(metrics=[metric], eval_every=0)
    parts = split_online_stream(data.train_stream, 7, access_task_boundaries=True)
    s.train(parts, eval_streams=[data.test_stream])
    assert [len(row) for row in metric.matrix()] == [1, 2, 3]
    assert metric.matrix()[-1] == [by_hand(s.model, e) for e in data.test_stream]


def test_joint_training_counts_all_its_tasks():
    data = benchmark()
    s = strategy(
        metrics=rwalk_metrics(),
        cls=JointTraining,
        criterion=torch.nn.CrossEntropyLoss(),
    )
    s.train(data.train_stream)
    values = s.eval(data.test_stream)
    expected = sum(by_hand(s.model, e) for e in data.test_stream) / 3
    assert values[A] == pytest.approx(expected) and F not in values


def no_rows(s, data):
    s.train(data.train_stream)
    return data.test_stream


def part_of_a_row(s, data):
    s.train(data.train_stream[0])
    s.eval(data.test_stream)
    s.train(data.train_stream[1])
    return data.test_stream[1]


def no_boundaries(s, data):
    s.train(split_online_stream(data.train_stream, 14), eval_streams=[])
    return data.test_stream


def attached_late(s, data):
    s.evaluator.active = False
    s.train(data.train_stream[0])
    s.evaluator.active = True
    s.train(data.train_stream[1])
    return data.test_stream


def revisited(s, data):
    for k in 0, 1, 0:
        s.train(data.train_stream[k])
        s.eval(data.test_stream if s.clock.train_exp_counter < 3 else [])
    return data.test_stream


def one_test_set(s, data):
    s.train(data.train_stream[0])
    return benchmark([(2, 3)]).test_stream


def other_classes(s, data):
    s.train(data.train_stream[0])
    return benchmark([(4, 5), (2, 3), (0, 1)]).test_stream


def empty_test_set(s, data):
    s.train(data.train_stream[0])
    return benchmark_of(
        test=[e.dataset.subset([]) for e in data.test_stream]
    ).test_stream


@pytest.mark.parametrize(
    "prepare, cause, remains",
    [
        (no_rows, "AverageForgetting.* task 1 after task 1 is missing", {A}),
        (part_of_a_row, "no AverageAccuracy, .* task 1 after task 2 is missing", set()),
        (no_boundaries, "no task boundaries", set()),
        (attached_late, "trained before the metrics saw it", set()),
        (revisited, "two of the trained tasks are experience 0", set()),
        (one_test_set, "one test set for all tasks", set()),
        (other_classes, "none of that task's classes", set()),
        (empty_test_set, "task 1 after task 1 is missing", set()),
    ],
)
def test_what_cannot_be_computed_warns_once_and_is_absent(prepare, cause, remains):
    s = strategy(metrics=rwalk_metrics())
    stream = prepare(s, benchmark())
    with pytest.warns(UserWarning, match=cause) as caught:
        warnings.simplefilter("always")
        s.eval(stream)
        assert set(s.eval(stream)) == remains
    assert len([w for w in caught if "rwalk_metrics" in str(w.message)]) == 1


def test_resume_from_a_state_dict():
    data = benchmark()
    first, metric, truth = watched(data, eval_every=0)
    first.train(data.train_stream[:2], eval_streams=[data.test_stream])
    (loaded,) = rwalk_metrics()
    loaded.load_state_dict(through_file(metric.state_dict()))
    second = strategy(metrics=[loaded])
    second.model.load_state_dict(first.model.state_dict())
    second.train(data.train_stream[2])
    truth.append([by_hand(second.model, e) for e in data.test_stream])
    assert second.eval(data.test_stream)[F] == forgetting(truth)


def test_two_sets_need_suffixes():
    data = benchmark()
    with pytest.raises(ValueError, match="suffix"):
        strategy(metrics=rwalk_metrics() + rwalk_metrics(head="multi")).train(
            data.train_stream
        )
    s = strategy(metrics=rwalk_metrics() + rwalk_metrics(head="multi", suffix="_multi"))
    s.train(data.train_stream)
    values = s.eval(data.test_stream)
    assert values["AverageAccuracy_multi/eval_phase/test_stream"] > values[A]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="got 97.0"):
        rwalk_metrics([97])
    with pytest.raises(ValueError, match="got 'task'"):
        rwalk_metrics(head="task")


def test_a_new_benchmark_each_day_is_a_new_task():
    def day(k):
        parts = {"train": blobs([0, 1], seed=k), "test": blobs([0, 1], 9, seed=9 + k)}
        return benchmark_of(**{n: [dataset(x + k, y)] for n, (x, y) in parts.items()})

    (metric,), truth = rwalk_metrics(), []
    s = strategy(metrics=[metric])
    for k in range(3):
        s.train(day(k).train_stream)
        tests = [day(j).test_stream[0] for j in range(k + 1)]
        values = s.eval(tests[::-1])
        truth.append([by_hand(s.model, test) for test in tests])
    assert metric.matrix() == truth and values[F] == forgetting(truth)
    assert "TaskForgetting/eval_phase/test_stream/Exp001" in values


def test_the_matrix_of_a_stream_that_was_not_evaluated_names_those_that_were():
    data, (metric,) = benchmark(), rwalk_metrics()
    s = strategy(metrics=[metric])
    s.train(data.train_stream[0])
    s.eval(data.valid_stream)
    with pytest.warns(UserWarning, match=r"Use matrix\('valid'\)"):
        assert metric.matrix() == [[None]]
