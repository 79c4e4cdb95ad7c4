"""Samples as libraries give them, and classes that come back."""

import pytest
import torch
from helpers import benchmark_of, blobs, dataset, mlp, strategy, through_file
from torch.utils.data import DataLoader, TensorDataset
from torchvision import tv_tensors

from rwalk_avalanche import (
    AccuracyMatrix,
    ExemplarMemory,
    ExemplarReplayPlugin,
    GaussianMemory,
    RWalk,
)

PAIRS = [(x, int(y)) for x, y in zip(*blobs([0, 1]))]
ROWS = [{"image": x, "label": y} for x, y in PAIRS]


@pytest.mark.parametrize(
    "make", [lambda: ExemplarMemory(2, transform=torch.neg), GaussianMemory]
)
def test_a_memory_of_rows_is_that_of_pairs(make):
    def pool_of(data):
        torch.manual_seed(0)
        memory = make()
        memory.add(mlp(), data)
        return next(iter(DataLoader(memory.join(data), 99)))

    rows, (x, y) = pool_of(ROWS), pool_of(PAIRS)
    assert rows["image"].equal(x) and rows["label"].equal(y) and len(y) > len(ROWS)


def test_protect_and_accuracy_pass_over_a_rows_id():
    model, rows = mlp(), [{"id": 7, "file": "a.png", **row} for row in ROWS]
    of_rows, of_pairs = RWalk(model), RWalk(model)
    of_rows.protect(rows)
    of_pairs.protect(PAIRS)
    model[0].bias.data += 1
    assert of_rows.penalty(model) == pytest.approx(of_pairs.penalty(model))
    accuracies = [AccuracyMatrix().evaluate(model, [data]) for data in (rows, PAIRS)]
    assert accuracies[0] == accuracies[1]


def test_a_row_with_two_unknown_inputs_is_refused():
    with pytest.raises(ValueError, match="cannot tell the model's input"):
        RWalk(mlp()).protect([{"depth": row["image"], **row} for row in ROWS])


def test_tv_tensors_come_back_from_a_file_as_they_were():
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYWH", canvas_size=(4, 4))
    data = [(tv_tensors.Image(torch.rand(3, 4, 4)), {"boxes": boxes})]
    memory, loaded = ExemplarMemory(1), ExemplarMemory(1)
    memory.add(mlp(), data)
    loaded.load_state_dict(through_file(memory.state_dict()))
    image, target = loaded.join(data)[1]
    assert type(image) is tv_tensors.Image and image.equal(data[0][0])
    assert vars(target["boxes"]) == vars(boxes)


def answers(count, seed):
    """Rows of one class, most of which are equal to some other."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randint(2, (count, 5), generator=generator).float()
    x[:, 2:] = 0
    return x, torch.zeros(count, dtype=torch.long)


def test_a_memory_tells_equal_samples_from_the_same_ones():
    memory, model = ExemplarMemory(30), mlp()
    for count, seed in (10, 0), (10, 1), (3, 2), (10, 0):
        memory.add(model, TensorDataset(*answers(count, seed)))
    assert len(memory) == 23


def test_a_buffer_tells_equal_samples_from_the_same_ones():
    learner = strategy([replay := ExemplarReplayPlugin(30)])
    for seed in 0, 1, 0:
        learner.train(benchmark_of(train=[dataset(*answers(10, seed))]).train_stream)
    assert len(replay.storage_policy.buffer) == 20
