from functools import partial

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.training import Naive
from helpers import (
    Recurrent,
    benchmark,
    gap,
    growing,
    mlp,
    noisy,
    on,
    strategy,
    through_file,
    train,
    weights,
)

from rwalk_avalanche import (
    ExemplarReplayPlugin,
    GaussianReplayPlugin,
    InMemoryPlugin,
    LossMaskPlugin,
    RWalk,
    RWalkPlugin,
    SolvedHeadPlugin,
    reference_accuracies,
    rwalk_metrics,
    save_checkpoint,
)
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.curvature import likelihood

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_cpu(s):
    return {name: p.cpu() for name, p in weights(s).items()}


@pytest.mark.parametrize("model", [mlp, growing, Recurrent])
@pytest.mark.parametrize("fisher", ["online", "exact", "kronecker"])
def test_equals_the_cpu(model, fisher, monkeypatch):
    # Each device has its own random numbers, so give both the CPU's probes.
    signs = likelihood._signs
    monkeypatch.setattr(likelihood, "_signs", lambda like: signs(like.cpu()).to(like))

    def run(device):
        plugins = [
            RWalkPlugin(1, fisher=fisher),
            ExemplarReplayPlugin(2),
            LossMaskPlugin("single"),
        ]
        s = train(plugins, model=model, device=device, metrics=rwalk_metrics())
        return on_cpu(s), s.eval(benchmark().test_stream)

    (ours, values), (expected, expected_values) = run("cuda"), run("cpu")
    assert gap(ours, expected) < 5e-3
    assert values == pytest.approx(expected_values, abs=0.03)


def test_the_solved_head_equals_the_cpus():
    def run(device):
        plugins = [RWalkPlugin(1), SolvedHeadPlugin()]
        return on_cpu(train(plugins, device=device))

    ours, expected = run("cuda"), run("cpu")
    torch.testing.assert_close(ours, expected, rtol=0.01, atol=0.01)


def test_no_host_synchronisation_after_a_tasks_first_window():
    def mode(name):
        return lambda s: torch.cuda.set_sync_debug_mode(
            name if s.clock.train_exp_iterations >= 2 else "default"
        )

    guard = on(before_forward=mode("error"), after_training_iteration=mode("default"))
    plugin = RWalkPlugin(1, delta_t=2)
    try:
        train([guard, plugin], device="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert plugin.penalty() > 0


def test_autocast_and_grad_scaler():

    class Mixed(Naive):
        def forward(self):
            with torch.autocast("cuda"):
                return super().forward().float()

        def backward(self):
            scaler.scale(self.loss).backward()

        def optimizer_step(self):
            scaler.step(self.optimizer)
            scaler.update()

    scaler = torch.amp.GradScaler(init_scale=256)
    assert (
        gap(
            on_cpu(train([RWalkPlugin(1)], cls=Mixed, device="cuda")),
            train([RWalkPlugin(1)]),
        )
        < 0.02
    )


@pytest.mark.parametrize("first, second", [("cpu", "cuda"), ("cuda", "cpu")])
def test_state_moves_between_devices(first, second):
    make, data = partial(RWalkPlugin, 1), benchmark().train_stream
    old, new = make(), make()
    trained, s = train([old], data[:1], device=first), strategy([new], device=second)
    s.model.load_state_dict(trained.model.state_dict())
    new.load_state_dict(through_file(old.state_dict()))
    s.train(data[1:], shuffle=False)
    assert gap(on_cpu(s), train([make()])) < 1e-3


def test_the_runners_default_grid_trains(tmp_path):
    assert main(f"compare --device cuda --steps 20 --out {tmp_path}".split()) == 0


def test_a_checkpoint_holds_the_devices_random_state(tmp_path):
    s = train([RWalkPlugin()], device="cuda")
    save_checkpoint(s, tmp_path / "strategy.pt")
    expected = torch.rand(3, device="cuda")
    maybe_load_checkpoint(strategy(), tmp_path / "strategy.pt")
    assert torch.equal(torch.rand(3, device="cuda"), expected)


def test_references_leave_the_devices_random_state_alone():
    before = torch.cuda.get_rng_state()
    reference_accuracies(
        partial(strategy, model=noisy, device="cuda"), benchmark(), seed=5
    )
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("layer", [None, "1"])
def test_trials_protection_gaussians_and_memory(layer):
    def run(strength, by_hand=()):
        rwalk = RWalkPlugin(strength)
        plugins = [
            rwalk,
            GaussianReplayPlugin(2, 2, layer_name=layer),
            InMemoryPlugin(),
        ]
        s = strategy(plugins, noisy, device="cuda")
        rwalk.protect(s.model, benchmark().valid_stream[0].dataset, strength=1)
        for k, experience in enumerate(benchmark().train_stream):
            rwalk.ewc_lambda = by_hand[k] if by_hand else strength
            s.train(experience)
        return s, rwalk.lambdas

    auto, lambdas = run("auto")
    assert all(lambdas[1:]) and gap(auto, run(0, lambdas)[0]) < 1e-6


def test_the_plain_loop_under_a_fused_optimizer_and_grad_scaler():
    def run(device, fused):
        torch.manual_seed(0)
        rwalk = RWalk(mlp().to(device), 1)
        scaler = torch.amp.GradScaler(device, enabled=fused)
        for experience in benchmark().train_stream:
            optimizer = torch.optim.Adam(rwalk.model.parameters(), 0.02, fused=fused)
            with rwalk.task(optimizer):
                for x, y, _ in torch.utils.data.DataLoader(experience.dataset, 4):
                    optimizer.zero_grad()
                    logits = rwalk.model(x.to(device))
                    scaler.scale(
                        torch.nn.functional.cross_entropy(logits, y.to(device))
                    ).backward()
                    scaler.step(optimizer)
                    scaler.update()
        return on_cpu(rwalk)

    assert gap(run("cuda", True), run("cpu", False)) < 1e-4
