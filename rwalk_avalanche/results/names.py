"""What tables and figures call methods, protocols and settings."""

from __future__ import annotations

import re
from typing import Any, Mapping

# The runner's methods, in the order of tables, with their names in result files.
METHODS = {
    "vanilla": "Vanilla",
    "ewc": "EWC",
    "pi": "PI",
    "rwalk": "RWalk",
    "icarl-hb1": "iCaRL-hb1",
    "icarl": "iCaRL",
    "builtin": "Built-in RWalk",
    "lwf": "LwF",
    "er-ace": "ER-ACE",
    "der++": "DER++",
    "gdumb": "GDumb",
}
PROTOCOLS = (
    "Multi-head",
    "Multi-head, with stored samples",
    "Single-head",
    "Single-head, with stored samples",
    "All outputs",
    "With draws from Gaussians",
)
_HEADERS = {
    "lambda": "λ",
    "alpha": "α",
    "eps": "ε",
    "lr": "Rate",
    "steps": "Steps a task",
    "epochs": "Epochs a task",
    "batch_size": "Batch",
    "delta_t": "Window (steps)",
    "exemplars": "Exemplars a class",
    "memory": "Memory (samples)",
}


def is_runners(run: Mapping[str, Any]) -> bool:
    """Whether ``rwalk-bench`` made the run."""
    return "recipe" in run["config"] and run["config"].get("method") in METHODS


def method_name(run: Mapping[str, Any]) -> str:
    """The run's name, without its head. The runner's EWC is EWC++."""
    name = re.sub(r", (single|multi)-head$", "", run["name"])
    return re.sub("^EWC", "EWC++", name) if is_runners(run) else name


def full_name(run: Mapping[str, Any]) -> str:
    """The method's name, with the head."""
    head = re.search(r", (single|multi)-head$", run["name"])
    return method_name(run) + (head[0] if head else "")


def protocol(run: Mapping[str, Any]) -> str:
    """One of ``PROTOCOLS``."""
    config = run["config"]
    if is_runners(run) and config.get("gaussians"):
        return PROTOCOLS[-1]
    start = {"multi": 0, "single": 2}.get(config.get("head"), 4)
    return PROTOCOLS[start + (is_runners(run) and bool(config.get("exemplars")))]


def header(setting: str) -> str:
    """The heading of a setting's column."""
    return _HEADERS.get(setting, setting.replace("_", " ").capitalize())
