"""Masks, offsets and Fishers give the same result on any form of a model's outputs."""

import pytest
import torch
from avalanche.training.losses import MaskedCrossEntropy
from helpers import SGD, benchmark, blobs, gap, mlp, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from rwalk_avalanche import (
    AccuracyMatrix,
    EWCPlusPlus,
    ExemplarMemory,
    ExemplarReplayPlugin,
    GaussianMemory,
    GaussianReplayPlugin,
    LossMaskPlugin,
    RWalkPlugin,
    reference_accuracies,
)

FORMS = {
    "log-probabilities": (nn.LogSoftmax(1), F.nll_loss),
    "probabilities": (nn.Softmax(1), lambda p, y: F.nll_loss(p.log(), y)),
}
LOGITS = nn.Identity(), F.cross_entropy


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fisher", ["empirical", "exact", "kronecker"])
def test_a_mask_and_a_fisher_act_as_on_logits(form, fisher):
    def run(last, criterion):
        plugins = [LossMaskPlugin("multi"), RWalkPlugin(0.01, fisher=fisher)]
        return train(plugins, model=lambda: mlp().append(last), criterion=criterion)

    assert gap(run(*FORMS[form]), run(*LOGITS)) < 1e-4


def test_mixing_acts_on_log_probabilities_as_on_logits():
    def run(last, criterion):
        plugins = [ExemplarReplayPlugin(2)]
        return train(plugins, model=lambda: mlp().append(last), criterion=criterion)

    assert gap(run(nn.LogSoftmax(1), nn.NLLLoss()), run(*LOGITS)) < 1e-4


@pytest.mark.parametrize("form", FORMS)
def test_adjust_gives_the_loss_of_the_logits(form):
    (last, criterion), (x, y) = FORMS[form], blobs([0, 1, 2], each=[2, 5, 9])
    logits, losses = mlp()(x), []
    for outputs, loss in (logits, F.cross_entropy), (last(logits), criterion):
        memory = ExemplarMemory()
        memory.join(TensorDataset(x, y))
        losses.append(loss(memory.adjust(outputs), y).item())
    assert losses[0] == pytest.approx(losses[1]) != F.cross_entropy(logits, y).item()


def test_a_mask_under_avalanches_masked_cross_entropy_is_the_same_mask():
    ours = train([LossMaskPlugin("multi")], criterion=MaskedCrossEntropy())
    assert gap(ours, train([LossMaskPlugin("multi")])) < 1e-5


def test_a_joint_reference_under_masked_cross_entropy_has_all_classes():
    criterion = MaskedCrossEntropy()
    reference_accuracies(
        lambda: train(stream=iter(()), criterion=criterion),
        benchmark(),
        last_only=True,
        progress=False,
    )
    assert criterion.current_classes == set(range(6))


def test_a_sigmoid_is_cut_at_one_half():
    model, (x, y) = nn.Sequential(nn.Linear(5, 1)), blobs([0, 1])
    expected = AccuracyMatrix().evaluate(model, [TensorDataset(x, y)])
    model.append(nn.Sigmoid())
    assert AccuracyMatrix().evaluate(model, [TensorDataset(x, y)]) == expected != [0.5]


def test_one_output_of_unknown_form_is_refused():
    model = nn.Sequential(nn.Linear(5, 1), nn.Hardtanh(0, 1))
    with pytest.raises(ValueError, match="a logit or a probability"):
        AccuracyMatrix().evaluate(model, [TensorDataset(*blobs([0, 1]))])


def fisher_under(loss, kind, last=()):
    torch.manual_seed(0)
    model, (x, y) = mlp(head=nn.Linear(7, 1)).extend(last), blobs([0, 1])
    ewc, targets = EWCPlusPlus(model, fisher=kind), y[:, None].float()
    optimizer = SGD(model.parameters())
    with ewc.task(optimizer, TensorDataset(x, targets), loss):
        loss(model(x), targets).backward()
        optimizer.step()
    return ewc.fisher


@pytest.mark.parametrize("kind", ["exact", "kronecker"])
def test_mse_has_one_fisher_in_either_order(kind):
    swapped = fisher_under(lambda output, y: F.mse_loss(y, output), kind)
    assert gap(swapped, fisher_under(F.mse_loss, kind)) < 1e-5


@pytest.mark.parametrize("kind", ["exact", "kronecker"])
def test_bce_has_one_fisher_with_and_without_logits(kind):
    ours = fisher_under(F.binary_cross_entropy, kind, [nn.Sigmoid()])
    assert gap(ours, fisher_under(F.binary_cross_entropy_with_logits, kind)) < 1e-5


def share_of_later_classes(model, seen):
    """It is 1 for the untrained model of these tests."""
    return (model(blobs(seen)[0]).argmax(1) >= len(seen)).float().mean()


def leaning_to_the_future():
    model = mlp()
    nn.init.constant_(model[2].bias[4:], 4)
    return model


@pytest.mark.parametrize(
    "replay",
    [
        ExemplarReplayPlugin,
        GaussianReplayPlugin,
        lambda: GaussianReplayPlugin(layer_name="1"),
    ],
)
def test_after_replay_the_model_learns_not_to_predict_classes_to_come(replay):
    stream = benchmark().train_stream[:2]
    model = train(
        [replay()], stream, model=leaning_to_the_future, train_epochs=12
    ).model
    assert share_of_later_classes(model, range(4)) < 0.1


@pytest.mark.parametrize("memory", [ExemplarMemory, GaussianMemory])
def test_under_adjust_the_model_learns_not_to_predict_classes_to_come(memory):
    model, memory, (x, y) = leaning_to_the_future(), memory(), blobs([0, 1])
    optimizer = SGD(model.parameters())
    for inputs, labels in [*DataLoader(memory.join(TensorDataset(x, y)), 7)] * 8:
        optimizer.zero_grad()
        F.cross_entropy(memory.adjust(model(inputs)), labels).backward()
        optimizer.step()
    assert share_of_later_classes(model, range(2)) < 0.1


def test_a_learnt_class_without_exemplars_stays_out_of_the_loss():
    memory = ExemplarMemory(0)
    memory.add(mlp(), TensorDataset(*blobs([0, 1])))
    memory.join(TensorDataset(*blobs([2, 3])))
    is_out = memory.adjust(torch.tensor([[0.0, 0, 1, 0, 0, 2]])).isneginf()
    assert is_out.tolist() == [[True, True, False, False, True, False]]
