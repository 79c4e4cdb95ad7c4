"""The table of Chaudhry et al. (ECCV 2018): A in percent, F and I."""

from __future__ import annotations

from .files import Settings

# (head, method, with exemplars): MNIST's three figures, then CIFAR-100's
_TABLE = {
    ("multi", "vanilla", False): (90.3, 0.12, 6.6e-4, 44.4, 0.36, 0.02),
    ("multi", "ewc", False): (99.3, 0.001, 0.01, 72.8, 0.001, 0.07),
    ("multi", "pi", False): (99.3, 0.002, 0.01, 73.2, 0, 0.06),
    ("multi", "rwalk", False): (99.3, 0.003, 0.01, 74.2, 0.004, 0.04),
    ("single", "vanilla", False): (38.0, 0.62, 0.29, 10.2, 0.36, -0.06),
    ("single", "ewc", False): (55.8, 0.08, 0.77, 23.1, 0.03, 0.17),
    ("single", "pi", False): (57.6, 0.11, 0.8, 22.8, 0.04, 0.2),
    ("single", "icarl-hb1", True): (36.6, 0.68, -0.01, 7.4, 0.40, 0.06),
    ("single", "icarl", True): (55.8, 0.19, 0.46, 9.5, 0.11, 0.35),
    ("single", "vanilla", True): (73.7, 0.30, 0.03, 12.9, 0.64, -0.3),
    ("single", "ewc", True): (79.7, 0.14, 0.22, 33.6, 0.27, -0.05),
    ("single", "pi", True): (78.7, 0.24, 0.05, 33.6, 0.27, -0.03),
    ("single", "rwalk", True): (82.5, 0.15, 0.14, 34.0, 0.28, -0.06),
}

# (dataset, tasks, model): exemplars a class, and the first column in the table
_SETTINGS = {("mnist", 5, "mlp"): (10, 0), ("cifar100", 10, "cnn"): (25, 3)}


def published(config: Settings) -> tuple[float, ...] | None:
    """Give the paper's A, F and I as fractions, if it has this row, data and budget."""
    model = config.get("model", "").replace("author-", "")
    setting = _SETTINGS.get((config.get("dataset", ""), config["tasks"], model))
    changed = config.get("validation") or config.get("class_order_seed") is not None
    changed = (
        changed or config.get("fisher") == "kronecker" or config.get("solved_head")
    )
    if not setting or changed or config.get("gaussians") or "recipe" not in config:
        return None
    (budget, column), exemplars = setting, config.get("exemplars", 0)
    row = _TABLE.get((config.get("head", ""), config.get("method", ""), exemplars > 0))
    if row is None or exemplars not in (0, budget):
        return None
    return (row[column] / 100, *row[column + 1 : column + 3])
