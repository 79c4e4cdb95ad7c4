"""From parsed flags to the configurations that they ask for."""

from __future__ import annotations

from argparse import Namespace
from itertools import product

from .arguments import SETTINGS
from .config import Config
from .data import Data
from .recipes import default_exemplars, make_config


def _rows(args: Namespace, budget: int) -> list[tuple[str, str, int]]:
    """Each row's method, head and exemplars."""
    if args.command == "run":
        exemplars = args.exemplars
        if exemplars is None:
            exemplars = budget if args.method.startswith("icarl") else 0
        head = args.head or ("single" if exemplars else "multi")
        return [(args.method, head, exemplars)]
    rows = []
    for row in product(
        args.methods, args.heads or ("multi", "single"), args.exemplars or (0, budget)
    ):
        method, head, exemplars = row
        if method.startswith("icarl") and (head == "multi" or not exemplars):
            continue
        if head == "multi" and exemplars and not (args.heads and args.exemplars):
            continue  # not in the paper, so only on request
        if row == ("builtin", "single", 0) and not args.exemplars:
            continue  # its extra pass would go past the protocol's loss mask
        rows.append(row)
    if not rows:
        raise ValueError("no row is left: iCaRL needs a single head and exemplars")
    return rows


def _check_device(name: str) -> None:
    import torch

    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).split("\n")[0]
        raise ValueError(f"cannot use --device {name}: {cause}") from None


def plan(args: Namespace, data: Data) -> dict[Config, Config | None]:
    """Each run's configuration, with that of its reference model, seed by seed."""
    if args.device != "cpu":
        _check_device(args.device)
    if args.augment not in (None, "none") and data.x.ndim != 4:
        raise ValueError(f"--augment {args.augment} needs images; the samples are flat")
    options = {key: getattr(args, key) for key in SETTINGS}
    options.update(data.options(args.tasks, args.model))
    return {
        make_config(options, method, head, exemplars, seed): (
            make_config(options, "joint", head, 0, seed) if args.intransigence else None
        )
        for seed in args.seeds
        for method, head, exemplars in _rows(args, default_exemplars(data.name))
    }
