import pytest
from helpers import ADAM, benchmark, gap, on, strategy, through_file, train, weights

from rwalk_avalanche import RWalkPlugin, capacity_metrics, plot_capacity

STREAM = benchmark().train_stream[:2]


def measured(strength, **options):
    plugin = RWalkPlugin(strength)
    (metric,) = capacity_metrics(plugin, **options)
    return train([plugin], STREAM, metrics=[metric], optimizer=ADAM), metric


def test_whole_length_trials_equal_two_real_runs():
    def real(strength):
        right = []
        spy = on(
            before_backward=lambda s: right.append(
                (s.mb_output.argmax(1) == s.mb_y).float().mean()
            )
        )
        s = train([RWalkPlugin(strength), spy], STREAM, optimizer=ADAM)
        return s, float(sum(right[-4:]) / 4)

    (held, held_accuracy), (free, free_accuracy) = real(100), real(0)
    start = weights(train([], STREAM[:1], optimizer=ADAM))
    s, metric = measured(100, trial_length=1)
    assert gap(s, held) == 0
    assert (
        metric.costs == pytest.approx([0, free_accuracy - held_accuracy])
        and metric.costs[1] > 0.1
    )
    held_moved, free_moved = (
        sum(((weights(run)[n] - start[n]) ** 2).sum() for n in ("0.weight", "0.bias"))
        ** 0.5
        for run in (held, free)
    )
    logged = s.evaluator.get_last_metrics()
    assert logged["HeldBack/train_phase/train_stream/0"] == pytest.approx(
        float(1 - held_moved / free_moved)
    )
    assert logged["PenaltyCost/train_phase/train_stream"] == metric.costs[1]


def test_auto_lambda_state_and_plot():
    _, metric = measured("auto")
    (loaded,) = capacity_metrics(RWalkPlugin())
    loaded.load_state_dict(through_file(metric.state_dict()))
    above, below, _ = plot_capacity(loaded).axes
    assert list(above.lines[0].get_ydata()) == metric.costs
    assert below.images[0].get_array()[:, 1].tolist() == list(
        metric.held_back[1].values()
    )


def test_a_plugin_that_the_strategy_lacks_is_refused():
    with pytest.raises(ValueError, match="that the strategy lacks"):
        strategy(metrics=capacity_metrics(RWalkPlugin())).train(STREAM)
