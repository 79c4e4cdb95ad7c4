"""What the scripts that train through rwalk-bench share."""

import argparse
import csv
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np

from rwalk_avalanche.bench.arguments import make_parser
from rwalk_avalanche.bench.engine.store import Store
from rwalk_avalanche.bench.engine.table import DEFAULT_TRIALS, run_table
from rwalk_avalanche.bench.engine.workers import workers_for
from rwalk_avalanche.bench.grid import rows_of
from rwalk_avalanche.bench.paper.data import load_data
from rwalk_avalanche.results.tables import as_csv, run_records

RESULTS = Path(__file__).parent / "results"
# One short training for every method, where the tuned recipe gives each its own.
ALIKE = "--steps 500 --lr 3e-3 --schedule cosine --augment warp"
VALIDATION_SEEDS = ["100", "101", "102"]


@lru_cache
def _load(dataset, root):
    return load_data(dataset, root)


def parser(description, seeds, dataset="mnist"):
    """Make a parser with the flags that all the scripts have."""
    cli = argparse.ArgumentParser(description=description)
    cli.add_argument("--dataset", default=dataset)
    cli.add_argument("--data-root", type=Path, default=Path("~/.avalanche/data"))
    if seeds:
        cli.add_argument("--seeds", nargs="+", default=seeds)
    cli.add_argument("--jobs", type=int, default=1)
    cli.add_argument("--device", default="cpu")
    cli.add_argument("--bf16", action="store_true")
    cli.add_argument("--work", type=Path, default=Path("results/studies"))
    cli.add_argument("--out", type=Path, default=RESULTS)
    return cli


def parse(description, seeds, dataset="mnist"):
    """Read those flags."""
    return parser(description, seeds, dataset).parse_args()


def half_size(args):
    """Load the dataset with each square of four pixels averaged into one."""
    data = _load(args.dataset, args.data_root)
    _, channels, height, width = data.x.shape
    squares = data.x.reshape(-1, channels, height // 2, 2, width // 2, 2)
    images = squares.mean((3, 5), dtype=np.float32).round().astype(np.uint8)
    x_train, x_test = np.split(images, [data.train_size])
    y_train, y_test = np.split(data.y, [data.train_size])
    with TemporaryDirectory() as folder:
        path = Path(folder, f"{args.dataset}-half.npz")
        np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
        return load_data(str(path), args.data_root)


def _rows(flags, data, trial_data):
    rows = rows_of(flags, data)
    if trial_data is None:
        return rows
    in_float32 = argparse.Namespace(**{**vars(flags), "bf16": False})
    stand_ins = rows_of(in_float32, trial_data)
    return [row._replace(trial=other.trial) for row, other in zip(rows, stand_ins)]


def run(
    args, commands, seeds=None, folder=None, trials=DEFAULT_TRIALS, trial_data=None
):
    """Give the results of these rwalk-bench commands. Finished runs are reused.

    They go to --work, without intransigence, unless a folder is given.
    A search's trials train on ``trial_data``, if it is given, and then in float32.
    """
    data, rows = _load(args.dataset, args.data_root), []
    shared = ["--device", args.device, "--seeds", *(seeds or args.seeds)]
    shared += ["--bf16"] if args.bf16 else []
    shared += [] if folder else ["--no-intransigence"]
    for command in commands:
        verb, *flags = command.split()
        parsed = make_parser().parse_args([verb, *shared, *flags])
        rows += _rows(parsed, data, trial_data)
    store = Store(folder or args.work)
    results = run_table(rows, store, workers_for(args.jobs), trials=trials)
    if results.failures:
        raise SystemExit("\n".join(results.failures))
    return results


def save(args, name, results, figure=None):
    """Write a line for each run, and the figure."""
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{name}_{args.dataset}.csv").write_text(as_csv(run_records(results)))
    if figure is not None:
        figure.savefig(args.out / f"{name}_{args.dataset}.png", dpi=90)


def save_lines(args, name, lines):
    """Write and print a table of measurements that are not runs of rwalk-bench."""
    args.out.mkdir(parents=True, exist_ok=True)
    text = as_csv(lines)
    (args.out / f"{name}.csv").write_text(text)
    print(text)


class Lines:
    """A CSV file with a line for each run: its settings, and then what it measured."""

    def __init__(self, path, settings, measures):
        self.path, self.measures = path, measures
        if not path.exists():
            path.write_text(",".join([*settings, *measures]) + "\n")

    def result(self, train, *settings):
        """Read the measures of ``train(*settings)``, or else run it and add them."""
        for line in csv.reader(self.path.read_text().splitlines()):
            if line[: len(settings)] == list(map(str, settings)):
                return dict(zip(self.measures, map(float, line[len(settings) :])))
        values = [round(value, 2) for value in train(*settings)]
        with self.path.open("a") as file:
            print(*settings, *values, sep=",", file=file)
        return dict(zip(self.measures, values))


def curves(axes, results, line, x):
    """Mean accuracy and its range against setting ``x``, for each ``line``."""
    points = defaultdict(lambda: defaultdict(list))
    for result in results:
        config = result["config"]
        points[config[line]][config[x]].append(100 * result["average_accuracy"])
    for name, values in points.items():
        xs = sorted(values)
        (drawn,) = axes.plot(xs, [fmean(values[v]) for v in xs], marker="o", label=name)
        low, high = ([pick(values[v]) for v in xs] for pick in (min, max))
        axes.fill_between(
            xs, low, high, color=drawn.get_color(), alpha=0.15, linewidth=0
        )
    axes.set_ylabel("Average accuracy (%)")
    axes.legend()
