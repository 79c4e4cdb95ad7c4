"""What tables and figures call methods, protocols and settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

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


def _head_suffix(run: Mapping[str, Any]) -> str:
    head = run["config"].get("head")
    return f", {head}-head" if head else ""


def method_name(run: Mapping[str, Any]) -> str:
    """The run's name, without its head. The runner's EWC is EWC++."""
    name = run["name"].removesuffix(_head_suffix(run))
    return name.replace("EWC", "EWC++", 1) if is_runners(run) else name


def full_name(run: Mapping[str, Any]) -> str:
    """The method's name, with the head."""
    return method_name(run) + _head_suffix(run)


def revision_of(config: Mapping[str, Any]) -> int | None:
    """How many corrections have changed the numbers of such a row of the runner."""
    method = config["method"]
    corrections = [
        # In 0.3.0: the loss of its extra pass, of future classes, and of the teacher.
        method == "builtin" and config["head"] == "single",
        method in ("icarl", "icarl-hb1", "er-ace"),
        method == "lwf" and not config["model"].endswith("mlp"),
        config.get("optimizer") == "soap",
        config.get("lambda") == "auto"
        and bool(config.get("exemplars") or config.get("gaussians")),
    ]
    # After 0.3.0: the factors, their mean over tasks, and BatchNorm.
    is_kronecker = config.get("fisher") == "kronecker"
    return any(corrections) + 2 * is_kronecker or None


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
