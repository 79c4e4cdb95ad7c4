"""Choose the settings of clinc150.py's rows, on the data set's own validation split.

The head's learning rate is chosen on the frozen encoder, and the other rows take it.
Then each row in TRIALS has three trials. The best are printed, for ROWS.
"""

from statistics import fmean

from benchmarks.tables.clinc150 import ROWS, parse, run
from rwalk_avalanche.results.tables import as_csv

FROZEN = "Frozen, Gaussians"
RATES = [dict(rate=rate) for rate in (1e-6, 3e-6, 1e-5)]
WITH_PENALTY = [
    dict(rate=rate, strength=strength)
    for rate, strength in ((3e-6, 0.3), (3e-6, 3), (1e-5, 30))
]
TRIALS = {
    "Fine-tuning": RATES,
    "RWalk": WITH_PENALTY,
    "RWalk, protect": [{**trial, "protect": 30} for trial in WITH_PENALTY],
    "Gaussians": RATES,
    "Gaussians, RWalk": WITH_PENALTY,
}


def search(args):
    """For each row, its best settings. All scores go to tuning_clinc150.csv."""
    lines = []

    def best(trials, **shared):
        named = {
            f"{row} {number}": (row, {**ROWS[row], **shared, **trial})
            for row in trials
            for number, trial in enumerate(trials[row])
        }
        results = run(args, {name: pair[1] for name, pair in named.items()}, "val")
        scores = {
            name: fmean(
                r["average_accuracy"] for r in results if r["config"]["method"] == name
            )
            for name in named
        }
        for name, (row, settings) in named.items():
            lines.append({"row": row, "settings": str(settings), "A": scores[name]})
        return dict(named[name] for name in sorted(named, key=scores.get))

    chosen = best({FROZEN: [dict(head_rate=rate) for rate in (1e-3, 2e-3, 3e-3)]})
    trials = {row: TRIALS[row] for row in args.rows if row in TRIALS}
    chosen.update(best(trials, head_rate=chosen[FROZEN]["head_rate"]))
    (args.out / "tuning_clinc150.csv").write_text(as_csv(lines))
    return chosen


if __name__ == "__main__":
    print(search(parse(__doc__, [100], "results/clinc150-validation")))
