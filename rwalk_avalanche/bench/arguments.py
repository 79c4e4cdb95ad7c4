"""The command line's flags. Nothing heavy is imported here."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from .. import __version__
from .methods import METHODS, PAPER_METHODS
from .paper import limits

# The flags that go into a configuration as they are, where given.
SETTINGS = [
    "class_order_seed",
    "validation",
    "recipe",
    "device",
    "bf16",
    "steps",
    "batch_size",
    "optimizer",
    "lr",
    "schedule",
    "augment",
    "eps",
    "gaussians",
    "solved_head",
    "alpha",
    "delta_t",
    "fisher",
    "selection",
    "mixing",
    "repeats",
]


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f">= {low}" if high == math.inf else f"in [{low}, {high:,}]"
            raise argparse.ArgumentTypeError(f"must be {bounds}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse puts it in its message
    return parse


def _or_auto(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return wraps(parse)(lambda text: text if text == "auto" else parse(text))


_COUNT, _POSITIVE, _SEED = _number(int, 0), _number(int, 1), _number(int, 0, 2**32 - 1)
_HEADS = ("single", "multi")
_COLUMNS_HELP = "of the table, such as lambda seeds average_accuracy training_seconds"


_OPTIMIZERS = ("adam", "soap")
# The settings that --search takes, each with the function that reads its values.
_SEARCHABLE: dict[str, Callable[[str], Any]] = {
    "lambda": _number(float, 0),
    "lr": _number(float, 0),
    "alpha": _number(float, 0, 1),
    "eps": _number(float, 1e-30),
    "delta-t": _POSITIVE,
    "repeats": _number(int, 1, limits.MAX_REPEATS),
    "optimizer": lambda text: _OPTIMIZERS[_OPTIMIZERS.index(text)],
}


def _searched(text: str) -> tuple[str, list[object] | tuple[float, float]]:
    """Read a setting with a list of values, or with the ends of a range."""
    name, _, values = text.partition("=")
    if name not in _SEARCHABLE:
        raise argparse.ArgumentTypeError(
            f"{name!r} is none of {', '.join(_SEARCHABLE)}"
        )
    key, parse = name.replace("-", "_"), _SEARCHABLE[name]
    try:
        if ".." not in values:
            return key, [parse(value) for value in values.split(",")]
        low, high = map(parse, values.split(".."))
        is_rising = 0 < low < high
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"cannot read the values of {text}") from None
    if not is_rising:
        raise argparse.ArgumentTypeError(f"the range of {text} must rise, from above 0")
    return key, (low, high)


def _shared_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    add = parser.add_argument_group("data").add_argument
    add(
        "--dataset",
        default="digits",
        help="digits (default), mnist, permuted-mnist, cifar100, an .npz file with "
        "x_train, y_train, x_test and y_test, or a folder with train/ and test/",
    )
    add(
        "--data-root",
        type=Path,
        default=Path("~/.avalanche/data"),
        metavar="DIR",
        help="where mnist and cifar100 are, or are downloaded to (%(default)s)",
    )
    add(
        "--tasks",
        type=_number(int, 1, limits.MAX_TASKS),
        metavar="N",
        help="tasks to split the classes into",
    )
    add(
        "--class-order-seed",
        type=_SEED,
        metavar="N",
        help="shuffle the classes, or choose the permutations",
    )
    add(
        "--validation",
        action="store_true",
        help="test on a held-out tenth of the training data, to choose settings",
    )

    add = parser.add_argument_group("settings (by default, the recipe's)").add_argument
    add("--recipe", choices=("tuned", "paper"), default="tuned", help="default: tuned")
    add(
        "--model",
        choices=(
            "mlp",
            "cnn",
            "resnet18",
            "resnet18-cifar",
            "slim-resnet18",
            "author-mlp",
            "author-cnn",
        ),
        help="cnn for colour, else mlp",
    )
    add(
        "--lambda",
        dest="strengths",
        type=_or_auto(_number(float, 0)),
        nargs="+",
        metavar="X",
        help="weight of the penalty or distillation, or auto; several give a row each",
    )
    add("--alpha", type=_number(float, 0, 1), metavar="X", help="the Fisher's rate")
    add("--delta-t", type=_POSITIVE, metavar="N", help="steps in a window")
    add("--eps", type=_number(float, 1e-30), metavar="X", help="of the path score")
    add("--fisher", choices=("online", "empirical", "exact", "kronecker"))
    add(
        "--gaussians",
        action="store_const",
        const=True,
        help="replay draws from Gaussians, in place of exemplars",
    )
    add(
        "--solved-head",
        action="store_const",
        const=True,
        help="solve the head from class statistics after each task",
    )
    add("--selection", choices=("mof", "uniform", "entropy", "plane"))
    add("--mixing", choices=("logit-adjusted", "weighted", "pooled"))
    add(
        "--repeats",
        type=_or_auto(_number(int, 1, limits.MAX_REPEATS)),
        metavar="N",
        help="of each exemplar in the pool, or auto",
    )
    add(
        "--steps",
        type=_number(int, 1, limits.MAX_STEPS),
        metavar="N",
        help="steps a task",
    )
    add("--batch-size", type=_number(int, 1, limits.MAX_BATCH_SIZE), metavar="N")
    add("--optimizer", choices=_OPTIMIZERS, help="soap is for convolutions")
    add("--lr", type=_number(float, 0), metavar="X", help="the learning rate")
    add("--schedule", choices=("constant", "cosine"))
    add("--augment", choices=("none", "shift", "shift-flip", "warp"))

    add = parser.add_argument_group("searching, on the validation split").add_argument
    add(
        "--search",
        type=_searched,
        nargs="*",
        metavar="NAME=VALUES",
        help="such as lr=0.001,0.003 or lambda=0.01..100; alone, it searches those two "
        "over the method's own ranges",
    )
    add("--trials", type=_POSITIVE, metavar="N", help="the most for a row (12)")
    add("--search-steps", type=_POSITIVE, metavar="N", help="a task, in a trial")
    add("--search-seeds", type=_SEED, nargs="+", metavar="N", help="default: 100")

    add = parser.add_argument_group("running").add_argument
    add("--columns", nargs="+", metavar="NAME", help=_COLUMNS_HELP)
    add("--seeds", type=_SEED, nargs="+", default=[0], metavar="N", help="default: 0")
    add(
        "--out",
        type=Path,
        default=Path("results"),
        metavar="DIR",
        help="folder of result files; finished runs in it are reused (%(default)s)",
    )
    add("--jobs", type=_POSITIVE, default=1, metavar="N", help="runs at a time")
    add("--scheduler", metavar="ADDRESS", help="of a Dask cluster to train on")
    add("--device", default="cpu", help="cpu (default), cuda, cuda:1, ...")
    add("--bf16", action="store_true", help="autocast; slow without hardware support")
    add(
        "--intransigence",
        choices=("last", "all"),
        default="last",
        help="train a joint reference model for the last task (default) or for each",
    )
    add(
        "--no-intransigence",
        dest="intransigence",
        action="store_const",
        const=None,
        help="train no reference model",
    )
    return parser


def make_parser() -> argparse.ArgumentParser:
    """Make the parser of ``rwalk-bench``."""
    parser = argparse.ArgumentParser(
        prog="rwalk-bench", description="Compare RWalk with other continual learners."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, *parents: Any) -> Callable[..., Any]:
        # An abbreviation would stop working when a later release adds a flag.
        return commands.add_parser(
            name, help=text, description=text, parents=parents, allow_abbrev=False
        ).add_argument

    add = command("run", "train one method, for each seed", _shared_flags())
    add("--method", choices=METHODS, default="rwalk", help="default: rwalk")
    add("--head", choices=_HEADS, help="default: single with exemplars, else multi")
    add("--exemplars", type=_COUNT, metavar="M", help="stored samples a class")

    add = command("compare", "train a grid, by default the paper's", _shared_flags())
    add("--methods", choices=METHODS, nargs="+", default=PAPER_METHODS)
    add("--heads", choices=_HEADS, nargs="+")
    add(
        "--exemplars",
        type=_COUNT,
        nargs="+",
        metavar="M",
        help="stored samples a class; default: 0, and the paper's for single-head",
    )

    add = command("report", "write tables and figures from a folder of results")
    add("folder", type=Path, metavar="DIR")
    add("--out", type=Path, metavar="DIR", help="default: DIR/report")
    add("--columns", nargs="+", metavar="NAME", help=_COLUMNS_HELP)
    return parser
