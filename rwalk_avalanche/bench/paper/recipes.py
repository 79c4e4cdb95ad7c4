"""The default settings of each row: the paper's, and those tuned on validation data."""

from __future__ import annotations

import json
from pathlib import Path

from ...regularisers.lambda_search import DEFAULT_LAMBDA
from ...results.files import Settings
from ..methods import JOINT, METHODS
from .config import Config

# Each file has settings for "all" rows and the joint reference, then by protocol
# and method. Rows under a model's name replace those. "other" is for users' own data.
TUNED = Path(__file__).parent / "tuned"
RATES = 1e-4, 0.03  # the range in which to search Adam's learning rate

_PAPER = {
    "batch_size": 64,
    "lr": 1e-3,
    "schedule": "constant",
    "augment": "none",
    "alpha": 0.9,
    "delta_t": 10,
    "fisher": "online",
    "selection": "mof",
    "mixing": "weighted",
    "repeats": 1,
}
_PAPER_BY_DATASET = {
    "mnist": {"steps": 1000},
    "cifar100": {"steps": 2000, "delta_t": 50},
    "permuted-mnist": {"steps": 1000},
    "digits": {"steps": 200},
    "other": {"steps": 500},
}
# The paper's λ on MNIST, and Avalanche's defaults.
_LAMBDAS = {"ewc": 75000, "pi": 0.1, "rwalk": 1000, "lwf": 1, "der++": 0.1}
_CIFAR_LAMBDAS = {"ewc": 3e6, "pi": 10}
_CIFAR_LAMBDAS_WITH_EXEMPLARS = {"ewc": 1.5e6, "rwalk": 500}
# Where a recipe has nothing for a method, it has the settings of its next of kin.
_KIN = {"builtin": "rwalk", "rwalk+lwf": "rwalk", "icarl-hb1": "icarl"}


def default_exemplars(dataset: str) -> int:
    """Give the paper's budget for a class."""
    return 25 if dataset == "cifar100" else 10


def make_config(
    options: Settings, method: str, head: str, exemplars: int, seed: int
) -> Config:
    """Fill in the recipe's settings for one row, around the ``options`` that are set.

    :param method: a key of ``METHODS``, or ``"joint"`` for the reference model.
    """
    given = {key: value for key, value in options.items() if value is not None}
    entry = METHODS.get(method, JOINT)
    if entry is JOINT:
        given = {
            k: v for k, v in given.items() if k not in ("gaussians", "solved_head")
        }
    settings = {**_recipe(given, method, head, exemplars), **given}

    strength = settings.pop("lambda")
    if not entry.lambdas:
        strength = None
    elif strength != "auto":
        strength = float(strength)
    elif method not in ("rwalk", "ewc", "pi"):
        raise ValueError(f"--lambda auto is for rwalk, ewc and pi, not {method}")
    for key in {"alpha", "delta_t", "fisher", "eps"} - set(entry.settings):
        settings[key] = None
    if method.startswith("icarl"):
        settings["mixing"] = "pooled"
    elif entry.needs_exemplars or not exemplars:
        settings.update(selection=None, mixing=None, repeats=None)
    if settings.get("optimizer") == "adam":
        del settings["optimizer"]
    if "optimizer" in settings and settings["model"].endswith("mlp"):
        raise ValueError("--optimizer soap needs a model with convolutions")
    if settings.get("gaussians") and exemplars:
        raise ValueError(
            "--gaussians takes the place of --exemplars, and of their methods"
        )
    settings.update(method=method, head=head, exemplars=exemplars, seed=seed)
    config = Config(strength=strength, **settings)
    config.check()
    return config


def _recipe(given: Settings, method: str, head: str, exemplars: int) -> Settings:
    family = given["dataset"] if given["dataset"] in _PAPER_BY_DATASET else "other"
    kin = _KIN.get(method, method)
    strengths = dict(_LAMBDAS)
    if family == "cifar100":
        strengths.update(_CIFAR_LAMBDAS)
        if exemplars:
            strengths.update(_CIFAR_LAMBDAS_WITH_EXEMPLARS)
    settings = {**_PAPER, **_PAPER_BY_DATASET[family]}
    settings["lambda"] = strengths.get(kin, DEFAULT_LAMBDA)

    rows: dict[str, Settings] = {}
    if given["recipe"] == "tuned":
        tuned = json.loads((TUNED / f"{family}.json").read_bytes())
        for section in tuned, tuned.get(given["model"], {}):
            for protocol in _tuned_protocols(given, head, exemplars):
                rows.update(section.get(protocol, {}))
        settings.update(tuned["all"])
        settings.update(rows.get(method, rows.get(kin, {})))
    if (
        given.get("fisher") == "kronecker"
        and "fisher" in METHODS.get(method, JOINT).settings
    ):
        settings["lambda"] = DEFAULT_LAMBDA  # the recipes' are for a diagonal
        settings.update(rows.get(f"{method}-k", {}))
    if not given["model"].endswith("cnn"):
        settings.pop("optimizer", None)  # the recipe's choice is for a small CNN
    return settings


def _tuned_protocols(given: Settings, head: str, exemplars: int) -> list[str]:
    """Name the protocols whose tuned rows apply. A later one's replace the earlier."""
    if exemplars or given.get("gaussians"):
        return ["replay"]
    if given["dataset"] == "permuted-mnist":  # each task has all classes
        return ["single"]
    if given.get("solved_head"):  # it trains as a head for each task does
        return ["multi", "solved"]
    return [head]


def reference_config(options: Settings, row: Config) -> Config:
    """Configure the joint model for a row's intransigence, with the row's budget."""
    budget = {key: getattr(row, key) for key in ("steps", "batch_size", "augment")}
    budget["optimizer"] = row.optimizer or "adam"
    return make_config({**options, **budget}, "joint", row.head, 0, row.seed)
