"""From the command line's flags to the engine's rows."""

from __future__ import annotations

import warnings
from argparse import Namespace
from contextlib import AbstractContextManager
from functools import partial
from itertools import product
from typing import NamedTuple

from ..results.files import Settings, run_name
from ..results.names import stored_name
from .arguments import SETTINGS
from .engine.plan import (
    Accuracies,
    Progress,
    Reference,
    Row,
    Run,
    Session,
    Space,
    Training,
)
from .engine.table import DEFAULT_SEARCH_SEEDS
from .methods import METHODS
from .paper.config import Config
from .paper.data import Data
from .paper.limits import MAX_POOL, MAX_VALUES, check_limit
from .paper.recipes import RATES, default_exemplars, make_config, reference_config


class _Protocol(NamedTuple):
    method: str
    head: str
    exemplars: int


def rows_of(args: Namespace, data: Data) -> list[Row]:
    """List the rows that the flags ask for."""
    if args.device != "cpu" and not args.scheduler:
        _check_device(args.device)
    shared = {key: getattr(args, key) for key in SETTINGS}
    shared.update(data.options(args.tasks, args.model))
    # By configuration, since a method without λ has one row for all its values.
    rows: dict[Config, Row] = {}
    for row, strength in product(_protocols(args, data), args.strengths or [None]):
        options = {**shared, "lambda": strength}
        config = make_config(options, row.method, row.head, row.exemplars, seed=0)
        _warn_of_lone_classes(config, data)
        rows[config] = _row(args, data, row, options)
    return list(rows.values())


def _protocols(args: Namespace, data: Data) -> list[_Protocol]:
    needs_one_head = args.gaussians or args.solved_head
    budget = 0 if needs_one_head else default_exemplars(data.name)
    if args.command == "run":
        exemplars = args.exemplars
        if exemplars is None:
            exemplars = budget if METHODS[args.method].needs_exemplars else 0
        head = args.head or ("single" if exemplars or needs_one_head else "multi")
        return [_Protocol(args.method, head, exemplars)]

    def is_wanted(method: str, head: str, exemplars: int) -> bool:
        if METHODS[method].needs_exemplars and (head == "multi" or not exemplars):
            return False
        if head == "multi" and exemplars:  # not in the paper
            return bool(args.heads and args.exemplars)
        if data.is_permuted:
            return not method.startswith("icarl")  # it needs new classes
        if (method, head, exemplars) == ("builtin", "single", 0):
            return bool(args.exemplars)
        return True

    has_one_head = data.is_permuted or needs_one_head
    heads = args.heads or (["single"] if has_one_head else ["multi", "single"])
    grid = product(args.methods, heads, args.exemplars or (0, budget))
    protocols = [_Protocol(*row) for row in grid if is_wanted(*row)]
    if not protocols:
        raise ValueError(
            f"no row is left: {', '.join(args.methods)} can run only with a single "
            f"head and exemplars"
        )
    return protocols


def _row(args: Namespace, data: Data, protocol: _Protocol, options: Settings) -> Row:
    def run(seed: int, changed: Settings, intransigence: str | None) -> Run:
        config = make_config({**options, **changed}, *protocol, seed)
        _check_fits(config, data)
        shared, reference = config.training, None
        training = Training(shared.stem, config.tasks, partial(_begin, shared), data)
        if intransigence:  # a search does not change the reference's rate
            joint, last_only = (
                reference_config(options, config),
                intransigence == "last",
            )
            train = partial(_train_reference, joint, last_only)
            reference = Reference(joint.to_json(), last_only, train, data)
        name = run_name(stored_name(config.name), config.head)
        return Run(name, config.to_json(), training, config.stream, reference)

    def trial(chosen: Settings) -> list[Run]:
        seeds = dict.fromkeys(args.search_seeds or DEFAULT_SEARCH_SEEDS)
        changed = {**chosen, "validation": True}
        changed["steps"] = args.search_steps or args.steps
        return [run(seed, changed, None) for seed in seeds]

    def final(chosen: Settings) -> list[Run]:
        return [run(seed, chosen, args.intransigence) for seed in args.seeds]

    config = make_config(options, *protocol, 0)
    name = run_name(config.name, config.head)
    return Row(name, _space(args, config, options), trial, final)


def _space(args: Namespace, config: Config, fixed: Settings) -> Space | None:
    """Give what the row searches, of the settings that its method has."""
    if args.search is None and not (
        args.trials or args.search_seeds or args.search_steps
    ):
        return None
    from .engine.search import log_range

    if args.validation:
        raise ValueError(
            "--search chooses on the validation split: leave out --validation"
        )
    asked = dict(args.search or ())
    for key in asked:
        if fixed.get(key) is not None:
            flag = key.replace("_", "-")
            raise ValueError(f"--{flag} fixes a setting that --search is to choose")
    return {
        key: values if isinstance(values, list) else log_range(*values)
        for key, values in (asked or {"lambda": config.lambdas, "lr": RATES}).items()
        if key in config.searchable and fixed.get(key) is None
    }


def _check_device(name: str) -> None:
    import torch

    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).split("\n")[0]
        raise ValueError(f"cannot use --device {name}: {cause}") from None


def _check_fits(config: Config, data: Data) -> None:
    if config.augment != "none" and (data.x.ndim != 4 or data.is_permuted):
        kind = "permuted" if data.is_permuted else "flat"
        raise ValueError(
            f"--augment {config.augment} needs images; the samples are {kind}"
        )
    if config.is_icarl and data.is_permuted:
        raise ValueError("iCaRL needs new classes in each task")
    values = config.batch_size * max(data.x[0].size, data.classes)
    check_limit("--batch-size makes a batch of {} values", values, MAX_VALUES)
    if isinstance(config.repeats, int):
        stored = min(config.exemplars * data.classes, data.train_size)
        check_limit("--repeats makes {} exemplars", stored * config.repeats, MAX_POOL)


def _warn_of_lone_classes(config: Config, data: Data) -> None:
    has_lone_class = not data.is_permuted and data.classes < 2 * config.tasks
    if config.head == "multi" and has_lone_class:
        warnings.warn(
            f"{data.classes} classes in {config.tasks} tasks leave a task with one "
            f"class, whose multi-head accuracy is always 100%: use a single head, or "
            f"fewer --tasks",
            stacklevel=1,
        )


# torch loads only where there is something to train.


def _begin(
    config: Config, data: Data, on_progress: Progress
) -> AbstractContextManager[Session]:
    from .paper.session import begin

    return begin(config, data, on_progress)


def _train_reference(
    config: Config, last_only: bool, data: Data, on_progress: Progress
) -> Accuracies:
    from .paper.session import train_reference

    return train_reference(config, last_only, data, on_progress)
