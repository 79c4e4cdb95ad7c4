"""The default settings of each row: the paper's, and those tuned on validation data."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.lambda_search import DEFAULT_LAMBDA
from .config import NEED_EXEMPLARS, OWN_MEMORY, Config

# Each file has settings for "all" rows and the joint reference, then by protocol
# and method. "other" is for users' own data.
TUNED = Path(__file__).parent / "tuned"

_COMMON = {
    "batch_size": 64,
    "lr": 1e-3,
    "schedule": "constant",
    "augment": "none",
    "alpha": 0.9,
    "delta_t": 10,
    "fisher": "online",
    "selection": "mof",
    "repeats": 1,
    "eps": None,
}

_PAPER: dict[str, dict[str, Any]] = {
    "mnist": {"steps": 1000},
    "cifar100": {"steps": 2000, "delta_t": 50},
    "permuted-mnist": {"steps": 1000},
    "digits": {"steps": 200},
    "other": {"steps": 500},
}
_PAPER_LAMBDA = {
    "mnist": {"ewc": 75000, "pi": 0.1, "rwalk": 1000},
    "cifar100": {"ewc": 3e6, "pi": 10, "rwalk": 1000},
}
_PAPER_LAMBDA_WITH_EXEMPLARS = {"cifar100": {"ewc": 1.5e6, "rwalk": 500}}

_PEERS_LAMBDA = {"lwf": 1, "der++": 0.1}  # Avalanche's defaults

_WINDOWED = ("strength", "alpha", "delta_t")
_OWN_SETTINGS = {
    "ewc": (*_WINDOWED, "fisher"),
    "rwalk": (*_WINDOWED, "fisher", "eps"),
    "builtin": _WINDOWED,
    "pi": ("strength", "eps"),
    "lwf": ("strength",),
    "der++": ("strength",),
}


def default_exemplars(dataset: str) -> int:
    """The paper's budget for a class."""
    return 25 if dataset == "cifar100" else 10


def make_config(
    options: Mapping[str, Any], method: str, head: str, exemplars: int, seed: int
) -> Config:
    """The recipe's settings for one row, under the ``options`` that are not None.

    :param method: one of ``METHODS``, or ``"joint"`` for the reference model.
    """
    family = options["dataset"] if options["dataset"] in _PAPER else "other"
    # The built-in is a drop-in peer, and iCaRL-hb1 is iCaRL predicting in another way.
    kin = {"builtin": "rwalk", "icarl-hb1": "icarl"}.get(method, method)
    strengths = {
        **_PEERS_LAMBDA,
        **_PAPER_LAMBDA.get(family, _PAPER_LAMBDA["mnist"]),
        **(_PAPER_LAMBDA_WITH_EXEMPLARS.get(family, {}) if exemplars else {}),
    }
    settings = {
        **_COMMON,
        **_PAPER[family],
        "strength": strengths.get(kin),
        "mixing": "weighted",
    }
    rows = {}
    if options["recipe"] == "tuned":
        tuned = json.loads((TUNED / f"{family}.json").read_bytes())
        # A solved head trains as a head for each task does.
        alone = "multi" if options.get("solved_head") else head
        rows = tuned.get(
            "replay" if exemplars or options.get("gaussians") else alone, {}
        )
        settings.update(tuned["all"])
        settings.update(rows.get(method, rows.get(kin, {})))
    if options.get("fisher") == "kronecker" and method in ("ewc", "rwalk"):
        settings["strength"] = DEFAULT_LAMBDA  # the recipes' are for a diagonal
        settings.update(rows.get(f"{method}-k", {}))
    settings.update({k: v for k, v in options.items() if v is not None})
    for key in "strength", "alpha", "delta_t", "fisher", "eps":
        if key not in _OWN_SETTINGS.get(method, ()):
            settings[key] = None
    if settings.get("optimizer") == "adam":
        del settings["optimizer"]
    if options.get("optimizer") != "soap" and not settings["model"].endswith("cnn"):
        settings.pop("optimizer", None)  # the recipe's choice is for a small CNN
    if "optimizer" in settings and settings["model"].endswith("mlp"):
        raise ValueError("--optimizer soap needs a model with convolutions")
    if settings["strength"] == "auto":
        if method not in ("rwalk", "ewc", "pi"):
            raise ValueError(f"--lambda auto is for rwalk, ewc and pi, not {method}")
    elif settings["strength"] is not None:
        settings["strength"] = float(settings["strength"])
    if method in NEED_EXEMPLARS and (head != "single" or not exemplars):
        raise ValueError(f"{method} needs --head single and --exemplars above 0")
    if method == "joint":
        settings.pop("gaussians", None)
        settings.pop("solved_head", None)
    if settings.get("solved_head") and (head == "multi" or method in NEED_EXEMPLARS):
        raise ValueError(f"--solved-head does not go with {method} and --head {head}")
    if settings.get("gaussians") and exemplars:
        raise ValueError(
            "--gaussians takes the place of --exemplars, and of their methods"
        )
    if kin == "icarl":
        settings["mixing"] = "pooled"
    if not exemplars or method in OWN_MEMORY:
        settings["selection"] = settings["mixing"] = settings["repeats"] = None
    settings.update(method=method, head=head, exemplars=exemplars, seed=seed)
    settings.setdefault("class_order_seed", None)
    return Config(**settings)


def reference_config(options: Mapping[str, Any], row: Config) -> Config:
    """The joint model for a row's intransigence. It has the row's own budget."""
    budget = {key: getattr(row, key) for key in ("steps", "batch_size", "augment")}
    budget["optimizer"] = row.optimizer or "adam"
    return make_config({**options, **budget}, "joint", row.head, 0, row.seed)


def settings_of(config: Config) -> list[str]:
    """The numeric settings that make a difference to this row."""
    own = {"lr", *_OWN_SETTINGS.get(config.method, ())} - {"fisher"}
    own -= {"alpha"} if config.fisher == "kronecker" else set()
    return sorted(own | ({"repeats"} if config.repeats else set()))
