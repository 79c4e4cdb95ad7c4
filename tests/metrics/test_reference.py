import random
from functools import partial

import numpy as np
import pytest
import torch
from avalanche.training import JointTraining, Naive
from helpers import Heads, benchmark, benchmark_of, growing, mlp, on, strategy
from oracle import by_hand

from rwalk_avalanche import reference_accuracies, rwalk_metrics

make = partial(strategy, criterion=torch.nn.CrossEntropyLoss())


@pytest.mark.parametrize("cls", [Naive, JointTraining])
@pytest.mark.parametrize(
    "model, tasks, head",
    [
        (mlp, None, "single"),
        (mlp, None, "multi"),
        (growing, None, None),
        (Heads, [0, 1, 2], None),
    ],
)
def test_each_model_trains_on_all_tasks_so_far(cls, model, tasks, head):
    data, made, labels = benchmark(tasks=tasks, each=20), [], []

    def new():
        labels.append(set())
        spy = on(before_forward=lambda s: labels[-1].update(s.mb_y.tolist()))
        made.append(make([spy], model=model, cls=cls, train_mb_size=8, train_epochs=4))
        return made[-1]

    values = reference_accuracies(new, data, head=head, progress=False)
    assert labels == [set(range(n)) for n in (2, 4, 6)]
    for k, s in enumerate(made):
        classes = range(2 * k if head == "multi" or tasks else 0, 2 * k + 2)
        assert values[k] == by_hand(s.model, data.test_stream[k], classes)
    first = range(2 if head == "multi" or tasks else 6)
    assert (
        by_hand(made[-1].model, data.test_stream[0], first) > 0.4 and values[-1] > 0.4
    )


def test_multi_head_references_train_on_each_tasks_own_logits():
    losses = []
    spy = on(before_backward=lambda s: losses.append((s.loss, s.mb_output, s.mb_y)))
    reference_accuracies(lambda: make([spy]), benchmark(), head="multi", last_only=True)
    loss, logits, y = losses[0]
    of_task = logits.view(-1, 3, 2)[range(len(y)), y // 2]
    assert loss.item() == pytest.approx(
        torch.nn.functional.cross_entropy(of_task, y % 2).item()
    )


def test_random_state_is_kept_and_last_only_gives_the_same_value(capsys):
    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    def new():
        s = make(train_epochs=1)
        s.model[0].weight.data += np.random.rand()
        return s

    seed()
    expected = draw()
    seed()
    every = reference_accuracies(new, benchmark())
    assert draw() == expected and "reference models" in capsys.readouterr().err
    assert reference_accuracies(new, benchmark(), last_only=True) == [
        None,
        None,
        every[2],
    ]


@pytest.mark.filterwarnings("error:rwalk_metrics")
def test_last_only_gives_intransigence_at_the_end_and_no_warning_before():
    data = benchmark()
    reference = reference_accuracies(make, data, last_only=True, progress=False)
    learner, emitted = make(), []
    learner.evaluator.metrics = rwalk_metrics(reference)
    for experience in data.train_stream:
        learner.train(experience)
        results = learner.eval(data.test_stream)
        emitted.append("Intransigence/eval_phase/test_stream" in results)
    assert emitted == [False, False, True]


def test_the_result_is_used_only_where_it_holds():
    data = benchmark()
    reference = reference_accuracies(make, data, head="multi")
    with pytest.raises(ValueError, match="measured with head='multi'"):
        rwalk_metrics(reference, head="single")
    s = make(metrics=rwalk_metrics(reference, head="multi"))
    s.train(data.train_stream[0])
    names = s.eval([*data.test_stream, *data.valid_stream])
    assert [n for n in names if "Intr" in n] == ["Intransigence/eval_phase/test_stream"]


def test_bad_input_is_refused():
    data, used = benchmark(), make()
    with pytest.raises(ValueError, match="new, untrained strategy"):
        reference_accuracies(lambda: used, data)
    sets = [experience.dataset for experience in data.train_stream]
    with pytest.raises(ValueError, match="3 tasks needs a test set"):
        reference_accuracies(make, benchmark_of(train=sets, test=sets[:2]))


def test_batches_smaller_than_the_number_of_tasks():
    sizes = set()
    spy = on(before_forward=lambda s: sizes.add(len(s.mb_y)))
    data = benchmark(tasks=[0, 1, 2])
    values = reference_accuracies(
        lambda: make([spy], train_mb_size=2), data, last_only=True
    )
    assert sizes == {2} and values[2] > 0.5
