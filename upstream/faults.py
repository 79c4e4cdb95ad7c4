"""Show each fault of Avalanche 0.6.0's RWalkPlugin beside this package's behaviour."""

import sys
from pathlib import Path

import torch
from avalanche.training import Naive
from avalanche.training.plugins import RWalkPlugin as BuiltIn

from rwalk_avalanche import RWalkPlugin

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import Heads, benchmark, gap, noisy, on, strategy, train  # noqa: E402


def steps_in_train_mode(plugin):
    modes = []
    train([plugin(), on(after_forward=lambda s: modes.append(s.model.training))])
    return f"{sum(modes)} of {len(modes)}"


def lambda_zero_is_plain_naive(plugin):
    return gap(train([plugin(0)], model=noisy), train([], model=noisy)) == 0


def new_head(plugin):
    train([plugin()], benchmark(tasks=[0, 1, 2]).train_stream, model=Heads)
    return "trains"


def weights_after_a_short_first_experience(plugin):
    model = train([plugin(delta_t=20)]).model
    return "finite" if all(p.isfinite().all() for p in model.parameters()) else "NaN"


def forward_passes_a_step(plugin):
    learner, calls = strategy([plugin()]), []
    learner.model.register_forward_hook(lambda *_: calls.append(1))
    learner.train(benchmark().train_stream)
    return len(calls) / learner.clock.train_iterations


def custom_forward(plugin):
    class TwoInputs(Naive):
        def forward(self):
            return self.model(self.mb_x, self.mb_x)

    train([plugin()], model=lambda: torch.nn.Bilinear(5, 5, 6), cls=TwoInputs)
    return "trains"


CHECKS = [
    steps_in_train_mode,
    lambda_zero_is_plain_naive,
    new_head,
    weights_after_a_short_first_experience,
    forward_passes_a_step,
    custom_forward,
]


def outcome(check, plugin):
    try:
        return str(check(plugin))
    except (KeyError, TypeError) as error:
        return type(error).__name__


if __name__ == "__main__":
    print(f"{'':40}{'built-in':12}ours")
    for check in CHECKS:
        name = check.__name__.replace("_", " ")
        print(f"{name:40}{outcome(check, BuiltIn):12}{outcome(check, RWalkPlugin)}")
