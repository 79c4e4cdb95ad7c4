"""A list of results that prints as a table."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .columns import check_columns
from .files import Result, load_result
from .names import full_name
from .rows import sections

if TYPE_CHECKING:
    import pandas as pd


class Results(list[Result]):
    """What :func:`compare` and :func:`load_results` return: a list of loaded results.

    :ivar failures: a message for each run or file that failed.
    :ivar reused: the results that were stored already, and so not trained again.
    :ivar reusable: how many stored runs were trained again for lack of ``resume``.
    :ivar trials: the validation runs of any search, as results of their own.
    """

    def __init__(self, results: Iterable[Result] = ()) -> None:
        super().__init__(results)
        self.failures: list[str] = []
        self.reused: list[Result] = []
        self.reusable = 0
        self.trials: Results | None = None

    def add(self, other: Results) -> None:
        """Take in other results, with their failures."""
        self.extend(other)
        self.failures += other.failures
        self.reused += other.reused
        self.reusable += other.reusable

    def table(self, columns: Sequence[str] | None = None) -> str:
        """Write the means over seeds as text, and say which runs were reused.

        :param columns: the names of settings, or ``steps``, ``trials``, ``loss_mask``,
            ``seeds``, ``p``, ``training_seconds``, ``carried_bytes``, ``published``, or
            a measure as :meth:`to_pandas` names it.
        """
        from .tables import as_text

        if self:
            check_columns(columns, (run["config"] for run in self))
        seeds = defaultdict(set)
        for run in self.reused:
            seeds[full_name(run)].add(run["config"]["seed"])
        lines = [
            f"Reused: {name}, seeds {' '.join(map(str, sorted(found)))}"
            for name, found in seeds.items()
        ]
        if self.reusable:
            lines.append(could_have_reused(self.reusable))
        if self.trials and self.trials.failures:
            count, first = len(self.trials.failures), self.trials.failures[0]
            lines.append(f"The search went on past {count} failed, such as: {first}")
        return "\n".join(
            [as_text(sections(self), columns) if self else "No results.", *lines]
        )

    def __str__(self) -> str:
        return "\n".join([self.table(), *(f"Error: {text}" for text in self.failures)])

    __repr__ = __str__

    def to_pandas(self, by_seed: bool = False) -> pd.DataFrame:
        """Give settings and measures, as fractions, for each row or each run."""
        import pandas as pd

        from .tables import row_records, run_records

        return pd.DataFrame(
            run_records(self) if by_seed else row_records(sections(self))
        )

    def report(
        self, folder: str | os.PathLike[str], columns: Sequence[str] | None = None
    ) -> None:
        """Write tables as Markdown, LaTeX and CSV, and figures as PNG and PDF.

        :param columns: as for :meth:`table`. The CSV files have them all.
        """
        from .report import write_report

        if not self:
            raise ValueError("there are no results to report")
        check_columns(columns, (run["config"] for run in self))
        write_report(self, Path(folder), columns)


def could_have_reused(count: int) -> str:
    """Say that ``compare`` trains stored runs again."""
    return (
        f"{count} stored {'run' if count == 1 else 'runs'} could have been reused, "
        f"with resume=True. A file that a new run replaces moves to earlier/."
    )


def load_results(folder: str | os.PathLike[str]) -> Results:
    """Read all result files of a folder. Those that cannot be are in ``failures``.

    Example::

        results = load_results("results")
        print(results.to_pandas()[["name", "average_accuracy"]])
        results.report("report")
    """
    if not Path(folder).is_dir():
        raise ValueError(f"no results in {folder}: it is not a folder")
    results = Results()
    for path in sorted(Path(folder).glob("[!.]*.json")):
        try:
            results.append(load_result(path))
        except (ValueError, OSError) as error:
            results.failures.append(str(error))
    return results
