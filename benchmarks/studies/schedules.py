"""Validation runs of RWalk-S on CIFAR-100, with schedules and related settings.

A plugin sets what varies as the network trains. All trials start from the same weights
and have the same number of steps in total.
"""

import math
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive

import rwalk_avalanche as rw
from benchmarks.runs import parse, save_lines
from rwalk_avalanche.bench.data import load_data
from rwalk_avalanche.bench.models import build_model
from rwalk_avalanche.bench.recipes import make_config
from rwalk_avalanche.bench.streams import make_benchmark

STEPS, RATE, TASKS = 1000, 1e-3, 10


@dataclass
class Schedule:
    """λ goes linearly from the second task to the last. The first has no penalty."""

    second_lambda: float = 1
    last_lambda: float = 1
    first_steps: int = STEPS
    warm_up_steps: int = 0
    alpha: float = 0.9
    shift_pixels: int = 4
    share_with_dropout: float = 1  # of each task's steps, from its start


TRIALS = {
    "Constant": Schedule(),
    "Rising λ": Schedule(second_lambda=0.4, last_lambda=3.6),
    "Longer first task": Schedule(first_steps=2800),
    "Warm-up": Schedule(warm_up_steps=150),
    "Slow Fisher average": Schedule(alpha=0.1),
    "Smaller shifts": Schedule(shift_pixels=2),
    "Dropout ends early": Schedule(share_with_dropout=0.6),
    "Both, with a larger λ": Schedule(
        second_lambda=2, last_lambda=2, shift_pixels=2, share_with_dropout=0.6
    ),
}


class SchedulePlugin(SupervisedPlugin):
    """Sets each task's λ and steps, and each step's rate and dropout."""

    def __init__(self, schedule, rwalk, in_memory):
        super().__init__()
        self.schedule, self.rwalk, self.in_memory = schedule, rwalk, in_memory

    def before_training_exp(self, strategy, **kwargs):
        task, schedule = strategy.clock.train_exp_counter, self.schedule
        ends = schedule.second_lambda, schedule.last_lambda
        self.rwalk.ewc_lambda = float(np.interp(task, (1, TASKS - 1), ends))
        later_steps = (STEPS * TASKS - schedule.first_steps) // (TASKS - 1)
        self.in_memory.steps = later_steps if task else schedule.first_steps

    def before_training_iteration(self, strategy, **kwargs):
        step = strategy.clock.train_exp_iterations
        warm_up = min(1, (step + 1) / (self.schedule.warm_up_steps + 1))
        cosine = (1 + math.cos(math.pi * step / self.in_memory.steps)) / 2
        for group in strategy.optimizer.param_groups:
            group["lr"] = RATE * warm_up * cosine
        drops = step < self.schedule.share_with_dropout * self.in_memory.steps
        for module in strategy.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.train(drops)


def make_strategy(schedule, device):
    model = build_model("cnn", (3, 32, 32), 100)
    model = model.to(device, memory_format=torch.channels_last)
    rwalk = rw.RWalkPlugin(schedule.second_lambda, schedule.alpha, delta_t=50)
    augment = partial(rw.random_shift_flip, pixels=schedule.shift_pixels)
    in_memory = rw.InMemoryPlugin(augment, steps=STEPS)
    return Naive(
        model=model,
        optimizer=rw.ConvSOAP(model.parameters()),
        train_mb_size=64,
        eval_mb_size=256,
        device=device,
        plugins=[
            SchedulePlugin(schedule, rwalk, in_memory),
            rwalk,
            rw.ExemplarReplayPlugin(25),
            rw.LossMaskPlugin("single"),
            in_memory,
        ],
        evaluator=None,
    )


def run_trials(args):
    data = load_data(args.dataset, args.data_root)
    options = {"recipe": "tuned", "validation": True, "device": "cpu", "bf16": False}
    options.update(data.options(TASKS, "cnn"))
    return rw.compare(
        {name: partial(make_strategy, TRIALS[name], args.device) for name in TRIALS},
        make_benchmark(data, make_config(options, "rwalk", "single", 25, 0)),
        seeds=map(int, args.seeds),
        head="single",
        out=args.work,
        jobs=args.jobs,
        dataset="cifar100 validation",
        train_options={"reset_optimizer_state": True},
    )


def as_line(result):
    """A result file has no place for the schedule, so this line lists it."""
    name = result["config"]["method"]
    return {
        "trial": name,
        "seed": result["config"]["seed"],
        **asdict(TRIALS[name]),
        "average_accuracy": result["average_accuracy"],
        "forgetting": result["forgetting"],
    }


if __name__ == "__main__":
    args = parse(__doc__, seeds=["100"], dataset="cifar100")
    results = run_trials(args)
    if results.failures:
        raise SystemExit("\n".join(results.failures))
    save_lines(args, f"schedules_{args.dataset}", list(map(as_line, results)))
