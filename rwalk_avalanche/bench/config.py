"""Everything that decides a run's result, and the names made from it. No torch."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

METHODS = {
    "vanilla": "Vanilla",
    "ewc": "EWC",
    "pi": "PI",
    "rwalk": "RWalk",
    "icarl-hb1": "iCaRL-hb1",
    "icarl": "iCaRL",
    "builtin": "Built-in RWalk",
}


@dataclass(frozen=True)
class Config:
    """One row of a table at one seed. A setting that its method lacks is None."""

    dataset: str
    data_sha256: str
    tasks: int
    class_order_seed: int | None
    validation: bool
    model: str
    recipe: str
    method: str
    head: str
    seed: int
    device: str
    bf16: bool
    steps: int
    batch_size: int
    lr: float
    schedule: str
    augment: str
    strength: float | None = None  # λ
    alpha: float | None = None
    delta_t: int | None = None
    fisher: str | None = None
    exemplars: int = 0
    selection: str | None = None
    mixing: str | None = None
    repeats: int | None = None

    @property
    def name(self) -> str:
        """The row's name in tables. -S marks the use of stored samples."""
        stores = self.exemplars and not self.is_icarl
        return METHODS.get(self.method, self.method) + ("-S" if stores else "")

    @property
    def is_icarl(self) -> bool:
        return self.method.startswith("icarl")

    @property
    def has_task_heads(self) -> bool:
        """Whether the model takes task labels, which the built-in needs to mask."""
        return self.method == "builtin" and self.head == "multi"

    @property
    def training(self) -> Config:
        """All but the way of predicting: equal for rows that share a run."""
        if self.is_icarl:
            return replace(self, method="icarl")
        if self.exemplars or self.method in ("builtin", "joint"):
            return self
        return replace(self, head="multi")  # the loss covers the task's logits only

    def to_json(self) -> dict[str, Any]:
        return {"lambda" if k == "strength" else k: v for k, v in asdict(self).items()}

    @property
    def stem(self) -> str:
        """A file name that no other configuration has."""
        text = json.dumps(self.to_json(), sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        stored = f"-m{self.exemplars}" if self.exemplars else ""
        return f"{self.method}-{self.head}{stored}-seed{self.seed}-{digest}"
