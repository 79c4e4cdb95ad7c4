"""Overriding the usual callbacks."""

import pytest
from helpers import benchmark, gap, on, strategy, train

from rwalk_avalanche import ExemplarReplayPlugin, LossMaskPlugin, RWalkPlugin

EVENTS = [
    "before_training_exp",
    "after_forward",
    "before_backward",
    "after_backward",
    "before_update",
    "after_update",
    "after_training_exp",
]


def test_the_work_happens_inside_super():
    seen = []

    class Watching(RWalkPlugin):
        def after_training_exp(self, strategy, **kwargs):
            seen.append(self.importance["0.weight"].any())
            super().after_training_exp(strategy, **kwargs)
            seen.append(self.importance["0.weight"].any())

    train([Watching()], benchmark().train_stream[:1])
    assert seen == [False, True]


@pytest.mark.parametrize("base", [RWalkPlugin, ExemplarReplayPlugin, LossMaskPlugin])
def test_overrides_run_once_and_change_no_result(base):
    calls = []

    def override(event):
        def callback(self, strategy, **kwargs):
            calls.append(event)
            getattr(base, event)(self, strategy, **kwargs)

        return callback

    subclass = type("Mine", (base,), {event: override(event) for event in EVENTS})
    s = train([subclass()])
    assert gap(s, train([base()])) == 0 < gap(s, train([]))
    assert calls.count("after_update") == s.clock.train_iterations
    assert calls.count("after_training_exp") == 3


@pytest.mark.parametrize(
    "base, event",
    [
        (RWalkPlugin, "before_backward"),
        (RWalkPlugin, "before_update"),
        (ExemplarReplayPlugin, "after_training_exp"),
    ],
)
def test_an_override_without_super_replaces_the_callback(base, event):
    subclass = type("Mine", (base,), {event: lambda *_, **__: None})
    options = {} if base is RWalkPlugin else {"mixing": "pooled"}
    assert gap(train([subclass(**options)]), train([])) == 0


def test_without_the_end_of_a_task_nothing_is_consolidated():
    plugin = type("Mine", (RWalkPlugin,), {"after_training_exp": lambda *_, **__: 0})()
    s = train([plugin], benchmark().train_stream[:1])
    assert not plugin.importance["0.weight"].any() and not s.model._state_dict_pre_hooks


def test_other_plugins_keep_their_order_around_a_nested_evaluation():
    order = []

    def named(name):
        return on(after_training_exp=lambda s: order.append(name))

    evaluating = on(after_training_exp=lambda s: s.eval(benchmark().test_stream))
    s = strategy([named("a"), evaluating, RWalkPlugin(), named("b")])
    listed = list(s.plugins)
    s.train(benchmark().train_stream[:2])
    assert order == list("abab") and s.plugins == listed
