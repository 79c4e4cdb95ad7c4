"""Choose the tuned recipe on the validation split, by the same search for each method.

A setting's score is its mean average accuracy over three seeds. λ moves by factors of
10 while that rises, and then the learning rate moves by factors of 3. Single-head rows
without exemplars take the best of the multi-head trainings, which they share. All rows
have the same steps, schedule and augmentation. The choice is written into the package.
A setting that diverges scores 0.
"""

import json
from collections import defaultdict
from copy import copy
from statistics import fmean

from joblib import Parallel, delayed

from benchmarks.runs import VALIDATION_SEEDS, as_flags, parse, run, save
from rwalk_avalanche.bench.recipes import TUNED, default_exemplars

# The λ that each search starts from, or None for a method that has none.
STARTS = {
    "replay": {
        **{"builtin": 0.1, "rwalk": 0.1, "ewc": 10, "pi": 0.01, "vanilla": None},
        **{"der++": 0.1, "er-ace": None, "lwf": 1, "gdumb": None, "icarl": None},
    },
    "multi": {
        "builtin": 1,
        "rwalk": 1,
        "ewc": 10000,
        "pi": 1,
        "lwf": 1,
        "vanilla": None,
    },
}


def times(value, factor):
    """Along 1, 3, 10, 30, ..."""
    text = f"{value * factor:.0e}"
    return float(text.replace("9e", "10e"))


def climb(score, settings, key, factor):
    best = settings
    for step in factor, 1 / factor:
        while score(trial := {**best, key: times(best[key], step)}) > score(best):
            best = trial
        if best is not settings:
            break
    return best


def search(args, shared, protocol, method):
    """All the runs of one search, with those of the rows that share its trainings."""
    head = "multi" if protocol == "multi" else "single"
    budget = default_exemplars(args.dataset) if protocol == "replay" else 0
    heads = head if budget or method == "builtin" else "multi single"
    methods = "icarl icarl-hb1" if method == "icarl" else method
    row = (
        f"compare --validation --methods {methods} --heads {heads} --exemplars {budget}"
    )
    log = {}

    def score(settings):
        flags = as_flags({**shared, **settings})
        try:
            log[flags] = run(args, [f"{row} {flags}"])
        except SystemExit as failure:
            if "diverged" not in str(failure):
                raise
            return 0
        own = [r for r in log[flags] if r["config"]["head"] == head]
        return fmean(
            r["average_accuracy"] for r in own if r["config"]["method"] == method
        )

    best = {"lr": 3e-3}
    if STARTS[protocol][method]:
        best = climb(
            score, {**best, "strength": STARTS[protocol][method]}, "strength", 10
        )
    climb(score, best, "lr", 3)
    return [result for results in log.values() for result in results]


def best_settings(results):
    """By protocol and method. Of equal scores, the one tried first wins."""
    scores = defaultdict(lambda: defaultdict(list))
    for result in results:
        config = result["config"]
        row = "replay" if config["exemplars"] else config["head"], config["method"]
        scores[row][config["lr"], config["lambda"]].append(result["average_accuracy"])
    chosen = defaultdict(dict)
    for (protocol, method), trials in scores.items():
        rate, strength = max(trials, key=lambda setting: fmean(trials[setting]))
        own = {} if strength is None else {"strength": strength}
        chosen[protocol][method] = {"lr": rate, **own}
    return chosen


if __name__ == "__main__":
    args = parse(__doc__, VALIDATION_SEEDS)
    path = TUNED / f"{args.dataset}.json"
    shared, alone = json.loads(path.read_text())["all"], copy(args)
    alone.jobs = 1  # the searches run side by side, and each one run at a time
    searches = Parallel(args.jobs)(
        delayed(search)(alone, shared, protocol, method)
        for protocol, methods in STARTS.items()
        for method in methods
    )
    results = [result for found in searches for result in found]
    path.write_text(
        json.dumps({"all": shared, **best_settings(results)}, indent=1) + "\n"
    )
    save(args, "tuning", results)
