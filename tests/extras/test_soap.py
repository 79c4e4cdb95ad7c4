import copy

import numpy as np
import pytest
import torch
from helpers import WIDTH, benchmark, gap, mlp, strategy, through_file, weights
from torch import nn

from rwalk_avalanche import ConvSOAP, RWalkPlugin


def oracle_move(gradients):
    """A kernel's whole move at rate 1: Adam on flat vectors, in a Kronecker basis."""
    flat, move = gradients.reshape(len(gradients), -1), 0
    squares, basis, mean = np.zeros(flat.shape[1]), np.eye(flat.shape[1]), 0 * flat[0]
    for step in range(1, len(gradients) + 1):
        ages = np.arange(step)[::-1]
        if step in (1, 3, 10, 20, 40):
            shares = 0.98**ages * np.where(ages == step - 1, 1, 0.02)
            past = np.sqrt(shares)[:, None, None] * gradients[:step]
            rows = np.linalg.svd(np.hstack(past))[0]
            columns = np.linalg.svd(np.vstack(past))[2].T
            old, basis = basis, np.kron(rows, columns)
            carried = np.diag(basis.T @ old @ np.diag(squares) @ old.T @ basis)
            # The least that any gradients with this running mean could have left.
            shares = 0.05 * 0.95 ** np.arange(999), 0.02 * 0.98 ** np.arange(999)
            running = mean * (1 - 0.95 ** (step - 1)) @ basis
            squares = np.maximum(carried, running**2 / sum(shares[0] ** 2 / shares[1]))
        mean = np.average(flat[:step], axis=0, weights=0.95**ages)
        squares = 0.98 * squares + 0.02 * (flat[step - 1] @ basis) ** 2
        scale = np.sqrt(squares / (1 - 0.98**step))
        scale = np.maximum(scale, 1e-4 * scale.max()) + 1e-8
        move += min(1, step / 20) * basis @ (mean @ basis / scale)
    return move


def cnn():
    return nn.Sequential(
        nn.Unflatten(1, (1, 1, WIDTH)),
        nn.Conv2d(1, 3, (1, 2)),  # a tall matrix
        nn.Tanh(),
        nn.Conv2d(3, 5, (1, 2)),  # a wide one
        nn.Flatten(),
        nn.Linear(15, 6),
    )


def give_gradients(parameters, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter).copy_(
            torch.randn(parameter.shape, generator=generator)
        )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_kernels_follow_the_oracle_and_the_rest_follows_adam(layout):
    model = cnn().double().to(memory_format=layout)
    twin = copy.deepcopy(model)
    soap = ConvSOAP(model.parameters(), 0.01, kernel_factor=3)
    adam = torch.optim.Adam([p for p in twin.parameters() if p.ndim < 4], 0.01)
    gradients = {p: [] for p in twin.parameters() if p.ndim == 4}
    for step in range(45):
        give_gradients(model.parameters(), step)
        give_gradients(twin.parameters(), step)
        soap.step()
        adam.step()
        for kernel, past in gradients.items():
            past.append(kernel.grad.flatten(1).numpy())
    for kernel, past in gradients.items():
        move = 0.01 * 3 * oracle_move(np.array(past))
        kernel.data -= torch.tensor(move).reshape(kernel.shape)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("seed", range(4))
def test_rotated_channels_give_a_rotated_move(seed):
    torch.manual_seed(seed)
    left, right = torch.linalg.qr(torch.randn(2, 4, 4, dtype=torch.double)).Q
    plain, rotated = (torch.zeros(4, 4, 1, 1, dtype=torch.double) for _ in range(2))
    optimizer = ConvSOAP([plain, rotated], 0.01)
    for gradient in torch.randn(12, 4, 4, dtype=torch.double):
        plain.grad = gradient[..., None, None]
        rotated.grad = (left @ gradient @ right)[..., None, None]
        optimizer.step()
    assert plain.norm() > 0.001
    torch.testing.assert_close(rotated.squeeze(), left @ plain.squeeze() @ right)


def test_a_zero_or_missing_gradient_moves_nothing():
    model = cnn()
    before = copy.deepcopy(model.state_dict())
    for parameter in model[1].parameters():
        parameter.grad = torch.zeros_like(parameter)
    ConvSOAP(model.parameters()).step()
    assert gap(before, model.state_dict()) == 0


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_diverged_gradient_shows_in_the_weights(value):
    kernel = torch.ones(4, 4, 1, 1)
    kernel.grad = torch.full_like(kernel, value)
    ConvSOAP([kernel]).step()
    assert kernel.isnan().all()


def test_a_closure_gives_the_gradient_and_the_loss():
    kernel = torch.ones(1, 1, 1, 1, requires_grad=True)

    def closure():
        loss = 3 * kernel.sum()
        loss.backward()
        return loss

    assert ConvSOAP([kernel]).step(closure) == 3 and kernel < 1


def test_a_stored_state_goes_on_exactly():
    model = cnn()
    optimizer = ConvSOAP(model.parameters(), 0.01, kernel_factor=3)
    give_gradients(model.parameters(), 0)
    optimizer.step()
    twin = copy.deepcopy(model)
    restored = ConvSOAP(twin.parameters())
    restored.load_state_dict(through_file(optimizer.state_dict()))
    for network, stepper in (model, optimizer), (twin, restored):
        give_gradients(network.parameters(), 1)
        stepper.step()
    assert gap(model.state_dict(), twin.state_dict()) == 0


@pytest.mark.parametrize("reset", [False, True])
def test_naive_trains_with_it_and_the_penalty_holds_the_kernels(reset):
    moved = []
    for strength in 0, 1000:
        learner = strategy([RWalkPlugin(strength)], cnn, ConvSOAP, train_epochs=4)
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
        ConvSOAP(model().parameters(), **options)


@pytest.mark.parametrize("seed", range(4))
def test_a_channel_that_wakes_before_a_renewal_takes_ordinary_steps(seed):
    torch.manual_seed(seed)
    kernel, noise = torch.zeros(8, 4, 1, 1), torch.randn(45, 8, 4, 1, 1)
    optimizer = ConvSOAP([kernel], 1, kernel_factor=1)
    for step, gradient in enumerate(noise):
        gradient[int(step == 30) : 3] = 0
        before, kernel.grad = kernel.clone(), gradient
        optimizer.step()
        assert (kernel - before).abs().max() < 4


@pytest.mark.parametrize("autocast", [False, True])
def test_the_first_step_is_the_gradients_polar_factor_in_any_precision(autocast):
    kernel = torch.zeros(6, 4, 3, 3)
    kernel.grad, rate = torch.randn_like(kernel), torch.tensor(20.0)
    left, _, right = torch.linalg.svd(kernel.grad.flatten(1), full_matrices=False)
    with torch.autocast("cpu", enabled=autocast):
        ConvSOAP([{"params": [kernel], "lr": rate}], kernel_factor=1).step()
    torch.testing.assert_close(kernel.flatten(1), -left @ right, atol=0.01, rtol=0)
    assert rate == 20


@pytest.mark.parametrize("name", ["weight_decay", "betas", "eps", "maximize"])
def test_options_that_it_lacks_are_refused_also_when_set_later(name):
    group = {"params": [torch.ones(1, 1, 1, 1)], "weight_decay": 0.0}
    with pytest.raises(ValueError, match=f"no option {name}"):
        ConvSOAP([{**group, name: 0.5}])
    optimizer = ConvSOAP([group])
    optimizer.param_groups[0][name] = 0.5
    with pytest.raises(ValueError, match=f"no option {name}"):
        optimizer.step()
