"""The accuracy on each task after each task, filled in any order."""

from __future__ import annotations

from collections.abc import Mapping


class MatrixEntries:
    """a[k][j], counting from 1. ``rows`` has the entries that are known."""

    def __init__(self, rows: Mapping[int, Mapping[int, float]] | None = None) -> None:
        self.rows = {k: dict(row) for k, row in (rows or {}).items()}

    def record(self, k: int, j: int, accuracy: float) -> None:
        """Set a[k][j]."""
        self.rows.setdefault(k, {})[j] = accuracy

    def replace_row(self, k: int, row: Mapping[int, float] | None) -> None:
        """Set all of row k, or forget it, as when the weights have changed."""
        self.rows.pop(k, None)
        if row is not None:
            self.rows[k] = dict(row)

    def triangle(self, tasks: int) -> list[list[float | None]]:
        """The lower triangle, with None where nothing was evaluated."""
        return [
            [self.rows.get(k, {}).get(j) for j in range(1, k + 1)]
            for k in range(1, tasks + 1)
        ]
