"""Everything that decides the result of a run of ``rwalk-bench``."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace

from ...results.files import Settings, file_stem
from ...results.names import revision_of
from ..methods import MethodSettings

# Left out of a file when unset, so that earlier files keep their names.
_OPTIONAL = ("eps", "gaussians", "optimizer", "solved_head")


@dataclass(frozen=True, kw_only=True)
class Config(MethodSettings):
    """One row of a table at one seed: its method, data, model and training."""

    dataset: str
    data_sha256: str
    tasks: int
    class_order_seed: int | None = None
    validation: bool
    model: str
    recipe: str
    seed: int
    device: str
    bf16: bool
    steps: int
    batch_size: int
    lr: float
    schedule: str
    augment: str
    optimizer: str | None = None  # Adam, unless it is "soap"

    @property
    def is_icarl(self) -> bool:
        return self.method.startswith("icarl")

    @property
    def stream(self) -> str:
        """Name the stream that scores the row: iCaRL's means predict on its own."""
        return "means" if self.method == "icarl" else "test"

    @property
    def has_task_heads(self) -> bool:
        """Tell whether the model takes task labels, as the built-in's users have it."""
        return self.method == "builtin" and self.head == "multi"

    @property
    def searchable(self) -> set[str]:
        """Name the numeric settings that make a difference to this row."""
        names = {"lr", "optimizer", *self.entry.settings} - {"fisher"}
        if self.lambdas:
            names.add("lambda")
        if self.repeats:
            names.add("repeats")
        if self.fisher == "kronecker":
            names.remove("alpha")
        return names

    @property
    def training(self) -> Config:
        """Give all but the way of predicting. Rows for which it is equal share it."""
        if self.is_icarl:
            return replace(self, method="icarl")
        if self.replays or self.solved_head or self.method in ("builtin", "joint"):
            return self
        return replace(self, head="multi")  # the loss covers the task's logits only

    def to_json(self) -> Settings:
        """Give the settings as a file has them. A corrected row has a ``revision``."""
        settings = {
            "lambda" if key == "strength" else key: value
            for key, value in asdict(self).items()
            if value is not None or key not in _OPTIONAL
        }
        revision = revision_of(settings)
        return {**settings, "revision": revision} if revision else settings

    @property
    def stem(self) -> str:
        """Make a file name that no other configuration has."""
        return file_stem(self.to_json())
