"""Everything that decides a run's result, and the names made from it. No torch."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from ..results.files import file_stem
from ..results.names import METHODS, revision_of

PAPER_METHODS = ["vanilla", "ewc", "pi", "rwalk", "icarl-hb1", "icarl", "builtin"]
OWN_MEMORY = ("er-ace", "der++", "gdumb")  # Avalanche's, with buffers of their own
NEED_EXEMPLARS = ("icarl-hb1", "icarl", *OWN_MEMORY)

# Left out of a file when unset, so that earlier files keep their names.
_OPTIONAL = ("eps", "gaussians", "optimizer", "solved_head")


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
    strength: float | str | None = None  # λ
    alpha: float | None = None
    delta_t: int | None = None
    fisher: str | None = None
    exemplars: int = 0
    selection: str | None = None
    mixing: str | None = None
    repeats: int | str | None = None
    eps: float | None = None
    gaussians: bool | None = None
    optimizer: str | None = None  # Adam, unless it is "soap"
    solved_head: bool | None = None

    @property
    def name(self) -> str:
        """Name the row: -K is Kronecker, -H a solved head, and -S or -G replay."""
        stores = self.exemplars and self.method not in NEED_EXEMPLARS
        fisher = "-K" if self.fisher == "kronecker" else ""
        memory = "-G" if self.gaussians else "-S" if stores else ""
        head = "-H" if self.solved_head else ""
        return METHODS.get(self.method, self.method) + fisher + head + memory

    @property
    def is_icarl(self) -> bool:
        return self.method.startswith("icarl")

    @property
    def is_mlp(self) -> bool:
        return self.model.endswith("mlp")

    @property
    def can_resume(self) -> bool:
        """Avalanche's own methods have no state that can be saved without pickle."""
        return self.method not in ("builtin", "lwf", *OWN_MEMORY)

    @property
    def has_task_heads(self) -> bool:
        """Whether the model takes task labels, which the built-in needs to mask."""
        return self.method == "builtin" and self.head == "multi"

    @property
    def loss_mask(self) -> str:
        """What the loss covers: the ``task``'s classes, those ``seen``, or ``none``."""
        if self.method in ("er-ace", "der++"):  # they have losses of their own
            return "none"
        if self.solved_head and not (self.exemplars or self.gaussians):
            return "task"
        return "task" if self.training.head == "multi" else "seen"

    @property
    def training(self) -> Config:
        """All but the way of predicting: equal for rows that share a run."""
        if self.is_icarl:
            return replace(self, method="icarl")
        has_memory = self.exemplars or self.gaussians or self.solved_head
        if has_memory or self.method in ("builtin", "joint"):
            return self
        return replace(self, head="multi")  # the loss covers the task's logits only

    def to_json(self) -> dict[str, Any]:
        """The settings as a file has them. A corrected row gets a new ``revision``."""
        settings = {
            "lambda" if key == "strength" else key: value
            for key, value in asdict(self).items()
            if value is not None or key not in _OPTIONAL
        }
        revision = revision_of(settings)
        return {**settings, "revision": revision} if revision else settings

    @property
    def stem(self) -> str:
        """A file name that no other configuration has."""
        return file_stem(self.to_json())
