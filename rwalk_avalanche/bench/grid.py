"""From parsed flags to the rows that they ask for."""

from __future__ import annotations

import warnings
from argparse import Namespace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from .arguments import SETTINGS
from .config import NEED_EXEMPLARS, Config
from .data import Data
from .limits import MAX_POOL, MAX_VALUES, check_limit
from .recipes import default_exemplars, make_config, reference_config
from .sweep import PlannedRun, Reference, Training


def _protocols(args: Namespace, data: Data) -> list[tuple[str, str, int]]:
    """Each row's method, head and exemplars."""
    needs_one_head = args.gaussians or args.solved_head
    budget = 0 if needs_one_head else default_exemplars(data.name)
    if args.command == "run":
        exemplars = args.exemplars
        if exemplars is None:
            exemplars = budget if args.method in NEED_EXEMPLARS else 0
        return [
            (
                args.method,
                args.head or ("single" if exemplars or needs_one_head else "multi"),
                exemplars,
            )
        ]
    heads = args.heads or (
        ("single",) if data.is_permuted or needs_one_head else ("multi", "single")
    )
    rows = []
    for row in product(args.methods, heads, args.exemplars or (0, budget)):
        method, head, exemplars = row
        if method in NEED_EXEMPLARS and (head == "multi" or not exemplars):
            continue
        if head == "multi" and exemplars and not (args.heads and args.exemplars):
            continue  # not in the paper, so only on request
        if data.is_permuted:
            rows += [] if method.startswith("icarl") else [row]  # it needs new classes
        elif row != ("builtin", "single", 0) or args.exemplars:
            rows.append(row)  # the built-in's extra pass would go past the loss mask
    if not rows:
        raise ValueError(
            f"no row is left: {', '.join(args.methods)} can run only with a single "
            f"head and exemplars"
        )
    return rows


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
    if (
        config.head == "multi"
        and not data.is_permuted
        and data.classes < 2 * config.tasks
    ):
        warnings.warn(
            f"{data.classes} classes in {config.tasks} tasks leave a task with one "
            f"class, whose multi-head accuracy is always 100%: use a single head, or "
            f"fewer --tasks",
            stacklevel=1,
        )


class Row(NamedTuple):
    """A row of the table, before its seeds and any search."""

    method: str
    head: str
    exemplars: int
    options: dict[str, Any]

    def config(self, seed: int, **changed: Any) -> Config:
        return make_config({**self.options, **changed}, *self[:3], seed)


def rows_of(args: Namespace, data: Data) -> list[Row]:
    """The rows that the flags ask for."""
    if args.device != "cpu" and not args.scheduler:
        _check_device(args.device)
    options = {key: getattr(args, key) for key in SETTINGS}
    options.update(data.options(args.tasks, args.model))
    rows = [
        Row(method, head, exemplars, {**options, "strength": strength})
        for (method, head, exemplars), strength in product(
            _protocols(args, data), args.strengths or [None]
        )
    ]
    return list({row.config(0): row for row in rows}.values())


def planned(
    row: Row, data: Data, seed: int, intransigence: str | None, **changed: Any
) -> PlannedRun:
    """One run of a row, with some settings changed. Its reference has none changed."""
    config = row.config(seed, **changed)
    _check_fits(config, data)
    shared, reference = config.training, None
    run = partial(_in_training_module, "train", shared)
    training = Training(shared.stem, config.steps * config.tasks, run, data)
    if intransigence:
        joint = reference_config(row.options, config)
        reference = _reference(joint, data, intransigence == "last")
    name = f"{config.name}, {config.head}-head"
    return PlannedRun(config.stem, name, config.to_json(), training, reference)


def plan(args: Namespace, data: Data) -> list[PlannedRun]:
    """Each run, seed by seed."""
    pairs = product(dict.fromkeys(args.seeds), rows_of(args, data))
    return [planned(row, data, seed, args.intransigence) for seed, row in pairs]


def _reference(joint: Config, data: Data, last_only: bool) -> Reference:
    tasks = joint.tasks if last_only else sum(range(joint.tasks + 1))
    run = partial(_in_training_module, "train_references", joint, last_only)
    return Reference(
        joint.stem, joint.to_json(), joint.steps * tasks, last_only, run, data
    )


def _in_training_module(function: str, *arguments: Any) -> Any:
    from . import training  # torch loads only if there is something to train

    return getattr(training, function)(*arguments)
