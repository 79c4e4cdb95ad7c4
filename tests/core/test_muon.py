import copy

import numpy as np
import pytest
import torch
from helpers import WIDTH, benchmark, gap, mlp, strategy, through_file, weights
from torch import nn

from rwalk_avalanche import ConvMuon, RWalkPlugin
from rwalk_avalanche.core.muon import orthogonalise


def by_singular_values(matrix):
    """The five rounds, on each singular value alone."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / np.sqrt(np.sum(values**2))
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def cnn():
    return nn.Sequential(
        nn.Unflatten(1, (1, 1, WIDTH)),
        nn.Conv2d(1, 4, (1, 2)),  # a tall matrix
        nn.Tanh(),
        nn.Conv2d(4, 3, (1, 2)),  # a wide one
        nn.Flatten(),
        nn.Linear(9, 6),
    )


def give_gradients(parameters, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter).copy_(
            torch.randn(parameter.shape, generator=generator)
        )


@pytest.mark.parametrize("seed", range(8))
def test_singular_values_come_close_to_one_at_any_scale(seed):
    random = np.random.RandomState(seed)
    matrix = random.randn(*random.randint(1, 20, 2)) * 10.0 ** random.randint(-8, 8)
    found = orthogonalise(torch.tensor(matrix)).numpy()
    np.testing.assert_allclose(found, by_singular_values(matrix), atol=1e-9)
    values = np.linalg.svd(found, compute_uv=False)
    assert values.min() > 0.68 and values.max() < 1.21


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_kernels_follow_the_oracle_and_the_rest_follows_adam(layout):
    model = cnn().double().to(memory_format=layout)
    twin = copy.deepcopy(model)
    muon = ConvMuon(model.parameters(), 0.01, kernel_factor=3)
    adam = torch.optim.Adam([p for p in twin.parameters() if p.ndim < 4], 0.01)
    sums = {p: 0 for p in twin.parameters() if p.ndim == 4}
    for step in range(6):
        give_gradients(model.parameters(), step)
        give_gradients(twin.parameters(), step)
        muon.step()
        adam.step()
        for kernel in sums:
            gradient = kernel.grad.numpy().reshape(len(kernel), -1)
            sums[kernel] = 0.95 * sums[kernel] + gradient
            direction = by_singular_values(gradient + 0.95 * sums[kernel])
            move = 0.01 * 3 * 0.2 * max(gradient.shape) ** 0.5 * direction
            kernel.data -= torch.tensor(move).reshape(kernel.shape)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_zero_or_missing_gradient_moves_nothing():
    model = cnn()
    before = copy.deepcopy(model.state_dict())
    for parameter in model[1].parameters():
        parameter.grad = torch.zeros_like(parameter)
    ConvMuon(model.parameters()).step()
    assert gap(before, model.state_dict()) == 0


def test_a_closure_gives_the_gradient_and_the_loss():
    kernel = torch.ones(1, 1, 1, 1, requires_grad=True)

    def closure():
        loss = 3 * kernel.sum()
        loss.backward()
        return loss

    assert ConvMuon([kernel]).step(closure) == 3 and kernel < 1


def test_a_stored_state_goes_on_exactly():
    model = cnn()
    optimizer = ConvMuon(model.parameters(), 0.01, kernel_factor=3)
    give_gradients(model.parameters(), 0)
    optimizer.step()
    twin = copy.deepcopy(model)
    restored = ConvMuon(twin.parameters())
    restored.load_state_dict(through_file(optimizer.state_dict()))
    for network, stepper in (model, optimizer), (twin, restored):
        give_gradients(network.parameters(), 1)
        stepper.step()
    assert gap(model.state_dict(), twin.state_dict()) == 0


@pytest.mark.parametrize("reset", [False, True])
def test_naive_trains_with_it_and_the_penalty_holds_the_kernels(reset):
    moved = []
    for strength in 0, 1000:
        learner = strategy([RWalkPlugin(strength)], cnn, ConvMuon, train_epochs=4)
        first, second, _ = benchmark().train_stream
        learner.train(first, reset_optimizer_state=reset)
        before = weights(learner)["3.weight"]
        learner.train(second, reset_optimizer_state=reset)
        moved.append((weights(learner)["3.weight"] - before).norm())
    assert 0 < moved[1] < moved[0] / 2


@pytest.mark.parametrize(
    "model, options, message",
    [
        (mlp, {}, "needs a model with 2-D convolutions"),
        (cnn, {"lr": -1}, "lr must be"),
        (cnn, {"kernel_factor": float("nan")}, "kernel_factor must be"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        ConvMuon(model().parameters(), **options)
