import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.checkpointing import maybe_load_checkpoint
from helpers import (
    ADAM,
    Heads,
    benchmark,
    benchmark_of,
    blobs,
    dataset,
    gap,
    growing,
    mlp,
    on,
    strategy,
    through_file,
    train,
)
from oracle import by_hand
from torch.nn import functional as F

from rwalk_avalanche import (
    ExemplarReplayPlugin,
    GaussianReplayPlugin,
    InMemoryPlugin,
    LossMaskPlugin,
    RWalkPlugin,
    save_checkpoint,
)
from rwalk_avalanche.replay import gaussians

LAYERS = pytest.mark.parametrize("layer", [None, "1"])


def small(layer=None):
    return GaussianReplayPlugin(2, 2, layer_name=layer)


@pytest.mark.parametrize("seed", range(3))
def test_draws_have_the_mean_variances_and_main_directions_of_the_samples(seed):
    torch.manual_seed(seed)
    samples = torch.randn(500, 2) @ torch.randn(2, 6) + 0.1 * torch.randn(500, 6) + 3
    mixture = gaussians.fit(samples, 1, 2)
    variances, axes = torch.linalg.eigh(samples.T.cov())
    main = axes[:, -2:] * variances[-2:] @ axes[:, -2:].T
    expected = main + (samples.var(0) - main.diag()).diag()
    draws, _ = gaussians.draw(mixture, 200_000)
    torch.testing.assert_close(draws.T.cov(), expected, atol=0.03, rtol=0.02)
    torch.testing.assert_close(draws.mean(0), samples.mean(0), atol=0.03, rtol=0)


def test_parts_find_clusters_and_none_is_a_lone_outlier():
    samples = torch.cat([torch.randn(300, 2), torch.randn(100, 2) + 20])
    assert sorted(gaussians.fit(samples, 2, 0).weights.tolist()) == [0.25, 0.75]
    samples[0] = 1000
    weights = gaussians.fit(samples, 8, 1).weights
    assert weights[weights > 0].min() * 400 > 9.5


@LAYERS
def test_loss_equals_a_hand_calculation_and_others_see_only_real_samples(
    layer, monkeypatch
):
    drawn, checked, draw = [], [], gaussians.draw
    monkeypatch.setattr(
        gaussians, "draw", lambda *a: drawn.append(draw(*a)) or drawn[-1]
    )

    def check(s):
        if drawn:
            x, parts = drawn[-1]
            offset = torch.tensor([14, 14, 18, 10, 0, 0]).log()
            logits = s.model[2](x) if layer else s.model(x)
            torch.testing.assert_close(s.mb_output, s.model(s.mb_x))
            real = s.model[2](s.model[:2](s.mb_x).detach()) if layer else s.mb_output
            expected = 0
            for scores, labels in (real, s.mb_y), (logits, parts // 2):
                would_win = scores > scores[:, :4].amax(1, keepdim=True)
                shifted = scores + offset.where(~would_win, offset.max())
                expected = expected + F.cross_entropy(shifted, labels)
            if layer:  # only a loss among the two new classes reaches the first layer
                new = (s.mb_output + offset)[:, 2:4]
                expected = expected + F.cross_entropy(new, s.mb_y - 2)
            weights = list(s.model.parameters())
            torch.testing.assert_close(
                torch.autograd.grad(s.loss, weights, retain_graph=True),
                torch.autograd.grad(expected, weights, retain_graph=True),
            )
            checked.append(s.loss.item() == pytest.approx(expected.item(), rel=1e-5))

    train(
        [on(before_backward=check), small(layer)],
        benchmark(each=[18, 10]).train_stream[:2],
    )
    assert checked == [True] * 14


@pytest.mark.parametrize(
    "model, tasks, layer",
    [
        (mlp, None, None),
        (growing, None, "1"),
        (Heads, [0, 1, 2], None),
        (Heads, [0, 1, 2], "trunk"),
    ],
)
def test_it_remembers_in_any_order_of_plugins(model, tasks, layer):
    data = benchmark(tasks=tasks, each=60)
    first, second = (
        train(
            [
                RWalkPlugin(1, fisher="empirical"),
                small(layer),
                LossMaskPlugin("single"),
                InMemoryPlugin(),
            ][::order],
            data.train_stream,
            model=model,
            train_mb_size=8,
            optimizer=ADAM,
        )
        for order in (1, -1)
    )
    assert gap(first, second) < 1e-5
    assert by_hand(first.model, data.test_stream[0], range(2 if tasks else 6)) > 0.5


@LAYERS
def test_resumes_from_a_checkpoint_and_from_a_state(layer, tmp_path):
    stream = benchmark().train_stream
    s = train([small(layer)], stream[:2])
    state = through_file(s.plugins[0].state_dict())
    save_checkpoint(s, tmp_path / "s.pt")
    s.train(stream[2])
    for from_state in False, True:
        resumed, _ = maybe_load_checkpoint(strategy(), tmp_path / "s.pt")
        if from_state:
            resumed.plugins[0] = small(layer)
            resumed.plugins[0].load_state_dict(state)
        resumed.train(stream[2])
        assert gap(resumed, s) == 0


@pytest.mark.parametrize("restores_weights", [False, True])
def test_old_gaussians_follow_a_linear_layer_exactly(restores_weights):
    def halve_the_weights(s):
        if restores_weights:
            s.model[0].weight.data /= 2

    stream = benchmark(each=60).train_stream
    plugin = GaussianReplayPlugin(1, 5, layer_name="0")
    plugins = [plugin, on(after_training_exp=halve_the_weights)]
    layer = train(plugins, stream, optimizer=ADAM).model[0]
    x = torch.stack([x for x, y, _ in stream[0].dataset if y == 0])
    features, stored = layer(x).detach(), plugin.state_dict()["classes"][0]
    (mean,), (directions,) = stored["means"], stored["directions"]
    torch.testing.assert_close(mean, features.mean(0), atol=0.01, rtol=0)
    covariance = directions.T @ directions
    torch.testing.assert_close(covariance, features.T.cov(), atol=0.01, rtol=0)


def test_a_frozen_layer_is_not_read_for_its_drift():
    def frozen():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    plugin, kept = small("1"), []
    spy = on(before_forward=lambda s: kept.append(plugin._features_before))
    train([plugin, spy], model=frozen)
    assert set(kept) == {None}


def test_no_features_outlast_their_task():
    plugin = small("1")
    train([plugin])
    assert plugin._features_before is None


def test_a_class_that_comes_back_keeps_its_size_and_weighs_both_visits():
    (x, y), plugin = blobs([0], 300), GaussianReplayPlugin(1, 2)
    stream = benchmark_of(
        train=[dataset(x, y), dataset(x[:100] + 4, y[:100])]
    ).train_stream
    train([plugin], stream, train_mb_size=100)
    (stored,) = plugin.state_dict()["classes"]
    assert stored["samples"] == 400 and stored["directions"].shape == (1, 2, 5)
    torch.testing.assert_close(stored["means"][0], x.mean(0) + 1, atol=0.2, rtol=0)


def test_online_parts_are_fitted_at_their_boundaries():
    plugin, stream = small(), benchmark().train_stream
    strategy([plugin]).train(
        split_online_stream(stream, 7, access_task_boundaries=True), eval_streams=[]
    )
    assert [stored["samples"] for stored in plugin.state_dict()["classes"]] == [14] * 6


def test_what_cannot_work_is_named():
    with pytest.raises(
        ValueError, match="has 2 samples, which its Gaussian would give"
    ):
        train([GaussianReplayPlugin()], benchmark(each=2).train_stream[:1])
    with pytest.raises(ValueError, match="no layer 'fc'"):
        train([small("fc")])
    with pytest.raises(ValueError, match="mixing='pooled'"):
        train([small(), ExemplarReplayPlugin()])
    with pytest.raises(ValueError, match="give it a layer_name"):
        train([small()], benchmark(dtype=torch.long).train_stream)
    with pytest.raises(ValueError, match="state is for rank=2"):
        GaussianReplayPlugin().load_state_dict(small().state_dict())
