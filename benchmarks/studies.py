"""What the scripts that train through rwalk-bench share."""

import argparse
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from statistics import fmean

import fast_cnn

from rwalk_avalanche.bench.arguments import make_parser
from rwalk_avalanche.bench.config import METHODS
from rwalk_avalanche.bench.data import load_data
from rwalk_avalanche.bench.grid import plan
from rwalk_avalanche.bench.store import Store
from rwalk_avalanche.bench.sweep import sweep
from rwalk_avalanche.bench.tables import runs_csv

RESULTS = Path(__file__).parent / "results"
# One short training for every method, where the tuned recipe gives each its own.
ALIKE = "--steps 500 --lr 3e-3 --schedule cosine --augment warp"
MULTI, REPLAY = "Multi-head", "Single-head, 10 exemplars a class"
PANELS = {MULTI: f"--head multi {ALIKE}", REPLAY: f"--exemplars 10 {ALIKE}"}
_load = lru_cache(load_data)


def parse(description, seeds, **switches):
    """The shared flags, and a script's own switches, given with their help."""
    cli = argparse.ArgumentParser(description=description)
    cli.add_argument("--dataset", default="mnist")
    cli.add_argument("--data-root", type=Path, default=Path("~/.avalanche/data"))
    if seeds:
        cli.add_argument("--seeds", nargs="+", default=seeds)
    cli.add_argument("--jobs", type=int, default=1)
    cli.add_argument("--device", default="cpu")
    cli.add_argument("--work", type=Path, default=Path("results/studies"))
    cli.add_argument("--out", type=Path, default=RESULTS)
    cli.add_argument("--fast-cnn", action="store_true", help="see fast_cnn.py")
    for name, text in switches.items():
        cli.add_argument(f"--{name}", action="store_true", help=text)
    args = cli.parse_args()
    if args.fast_cnn:
        if args.jobs != 1:
            cli.error("--fast-cnn runs in one process, so it needs --jobs 1")
        fast_cnn.install()
    return args


def run(args, commands, seeds=None):
    """The results of these rwalk-bench commands. Finished ones in --work are reused."""
    data, rows = _load(args.dataset, args.data_root), {}
    shared = ["--no-intransigence", "--device", args.device]
    shared += ["--seeds", *(seeds or args.seeds)]
    for command in commands:
        rows.update(plan(make_parser().parse_args(command.split() + shared), data))
    results, failures = sweep(rows, data, Store(args.work), args.jobs)
    if failures:
        raise SystemExit("\n".join(failures))
    return results


def save(args, name, results, figure=None):
    """Write a line for each run, and the figure."""
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{name}_{args.dataset}.csv").write_text(runs_csv(results))
    if figure is not None:
        figure.savefig(args.out / f"{name}_{args.dataset}.png", dpi=90)


def curves(axes, results, line, x):
    """Mean accuracy and its range against setting ``x``, for each ``line``."""
    points = defaultdict(lambda: defaultdict(list))
    for result in results:
        config = result["config"]
        points[config[line]][config[x]].append(100 * result["average_accuracy"])
    for name, values in points.items():
        xs = sorted(values)
        (drawn,) = axes.plot(
            xs,
            [fmean(values[v]) for v in xs],
            marker="o",
            label=METHODS.get(name, name),
        )
        low, high = ([pick(values[v]) for v in xs] for pick in (min, max))
        axes.fill_between(
            xs, low, high, color=drawn.get_color(), alpha=0.15, linewidth=0
        )
    axes.set_ylabel("Average accuracy (%)")
    axes.legend()
