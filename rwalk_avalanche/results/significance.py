"""Which rows of a table cannot be told from the best, by a paired test over seeds."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import ttest_rel

from .names import protocol
from .summary import MEASURES, TableRow, measures_of

LEVEL = 0.05


class Verdict(NamedTuple):
    """One row on one measure.

    :ivar p: of its gap to the best row, or NaN for that row and where there is no test.
    :ivar is_best: whether it has the best mean among several rows.
    """

    p: float = math.nan
    is_best: bool = False

    @property
    def is_level(self) -> bool:
        """Whether the test cannot tell this row from the best."""
        return self.p >= LEVEL


def verdicts(rows: Sequence[TableRow], measure: str) -> list[Verdict]:
    """Each row is set against the best of its protocol, on the seeds that both have.

    The test is a two-sided paired t-test, and needs two seeds. The best row is picked
    after looking, so Holm's correction counts all pairs of the rows.
    """
    found, column = [Verdict()] * len(rows), MEASURES.index(measure)
    groups = defaultdict(list)
    for place, row in enumerate(rows):
        if not math.isnan(row.means[column]):
            groups[protocol(row.runs[0])].append(place)
    for places in groups.values():
        score = rows[places[0]].score
        is_rising = column == 0 and not (score and score.lower_is_better)
        best = (max if is_rising else min)(places, key=lambda i: rows[i].means[column])
        tests = {i: _paired(rows[i], rows[best], measure) for i in places if i != best}
        known = sorted((p, i) for i, p in tests.items() if not math.isnan(p))
        corrected, pairs = 0.0, math.comb(len(known) + 1, 2)
        for rank, (p, place) in enumerate(known):
            corrected = min(1.0, max(corrected, p * (pairs - rank)))
            found[place] = Verdict(corrected)
        found[best] = Verdict(is_best=len(places) > 1)
    return found


def _paired(row: TableRow, best: TableRow, measure: str) -> float:
    ours, theirs = (
        {run["config"].get("seed"): measures_of(run)[measure] for run in own.runs}
        for own in (row, best)
    )
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    if len(pairs) < 2:
        return math.nan
    if all(math.isclose(a or 0, b or 0, abs_tol=1e-12) for a, b in pairs):
        return 1.0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # all gaps are the same
        return float(ttest_rel(*zip(*pairs)).pvalue)
