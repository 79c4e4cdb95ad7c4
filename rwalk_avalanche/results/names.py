"""What tables and figures call methods, protocols and settings."""

from __future__ import annotations

from .files import Result, Settings

# The order of the paper's table. The runner's other methods follow, by name.
_PAPER_ORDER = ["vanilla", "ewc", "pi", "rwalk", "icarl-hb1", "icarl", "builtin"]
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


def is_runners(run: Result) -> bool:
    """Tell whether ``rwalk-bench`` made the run."""
    return run["config"].keys() >= {"recipe", "validation", "class_order_seed"}


def stored_name(name: str) -> str:
    """Give a method's name as the runner's files have it, where EWC++ is "EWC"."""
    return name.replace("EWC++", "EWC")


def method_name(run: Result) -> str:
    """Give the run's name, without its head."""
    name = run["name"].removesuffix(_head_suffix(run))
    if is_runners(run):
        return name.replace("EWC", "EWC++")
    return name


def full_name(run: Result) -> str:
    """Give the method's name, with the head."""
    return method_name(run) + _head_suffix(run)


def _head_suffix(run: Result) -> str:
    head = run["config"].get("head")
    return f", {head}-head" if head else ""


def protocol(run: Result) -> str:
    """Give the run's group in a table, which is one of ``PROTOCOLS``."""
    config = run["config"]
    if is_runners(run) and config.get("gaussians"):
        return "With draws from Gaussians"
    if not config.get("head"):
        return "All outputs"
    stored = ", with stored samples" if is_runners(run) and config["exemplars"] else ""
    return f"{config['head'].capitalize()}-head{stored}"


def table_order(run: Result) -> tuple[object, ...]:
    """Sort by protocol, then the runner's methods, and users' as they come."""
    config, group = run["config"], PROTOCOLS.index(protocol(run))
    if not is_runners(run):
        return group, len(_PAPER_ORDER) + 1
    method, strength = config["method"], config.get("lambda") or 0
    is_papers = method in _PAPER_ORDER
    return (
        group,
        _PAPER_ORDER.index(method) if is_papers else len(_PAPER_ORDER),
        method_name(run),
        config["exemplars"],
        -1 if strength == "auto" else strength,
        config["steps"],
    )


def revision_of(config: Settings) -> int | None:
    """Count the corrections that have changed the numbers of a row of the runner."""
    method, is_single = config["method"], config["head"] == "single"
    replays = bool(config.get("exemplars") or config.get("gaussians"))
    is_split = config["dataset"] != "permuted-mnist"
    in_0_3_0 = [
        method == "builtin" and is_single,  # the loss of its extra pass
        method in ("icarl", "icarl-hb1", "er-ace"),  # classes still to come
        method == "lwf"
        and not config["model"].endswith("mlp"),  # its teacher's dropout
        config.get("optimizer") == "soap",
        config.get("lambda") == "auto" and replays,
    ]
    in_0_4_0 = [
        config.get("fisher") == "kronecker",
        method == "er-ace",  # its cosine head
        # A softmax for each task's classes, where they have classes of their own:
        is_split and method == "lwf" and not (is_single and replays),
        is_split and method == "builtin" and is_single and not replays,
    ]
    return any(in_0_3_0) + 2 * any(in_0_4_0) or None


def header(setting: str) -> str:
    """Give the heading of a setting's column."""
    return _HEADERS.get(setting, setting.replace("_", " ").capitalize())


def setting_text(value: object) -> str:
    """Write a setting as a cell, with no digit lost."""
    if isinstance(value, float):
        short = f"{value:g}"
        return short if float(short) == value else repr(value)
    return "" if value is None else str(value)
