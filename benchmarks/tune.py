"""Choose the tuned recipe on the validation split, by the same search for each method.

λ moves by factors of 10 while the average accuracy rises, and then the learning rate
moves by factors of 3. For multi-head, where the methods end up close, λ then moves by
factors of 3 too. Every search has the settings that all rows share. Its choice is
written into the package, unless the row has a schedule of its own, for which the
search's rate would not hold.
"""

import json
from statistics import fmean

from studies import parse, run, save

from rwalk_avalanche.bench.recipes import TUNED, default_exemplars

START = {"ewc": 100, "pi": 1, "rwalk": 1, "builtin": 1, "vanilla": None}
FLAGS = {"strength": "--lambda"}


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


def search(args, shared, method, protocol, log):
    head = "multi" if protocol == "multi" else "single"
    budget = default_exemplars(args.dataset) if protocol == "replay" else 0
    # Without exemplars, one training gives both heads.
    heads = head if budget or method == "builtin" else "multi single"
    row = (
        f"compare --validation --methods {method} --heads {heads} --exemplars {budget}"
    )

    def score(settings):
        chosen = {**shared, **settings}.items()
        flags = " ".join(f"{FLAGS.get(k, f'--{k}')} {v}" for k, v in chosen)
        results = [
            r for r in run(args, [f"{row} {flags}"]) if r["config"]["head"] == head
        ]
        log.update({json.dumps(r["config"]): r for r in results})
        return fmean(r["average_accuracy"] for r in results)

    best = {"lr": 3e-3}
    if START.get(method):
        best["strength"] = times(START[method], 0.01 if budget else 1)
        best = climb(score, best, "strength", 10)
    best = climb(score, best, "lr", 3)
    if protocol == "multi" and "strength" in best:
        best = climb(score, best, "strength", 3)
    print(protocol, method, best, round(score(best), 4), flush=True)
    return best


if __name__ == "__main__":
    args, log = parse(__doc__, seeds=["100"]), {}
    path = TUNED / f"{args.dataset}.json"
    tuned = json.loads(path.read_text())
    for protocol, methods in {
        "replay": [*START, "icarl", "icarl-hb1"],
        "multi": START,
        "single": [method for method in START if method != "builtin"],
    }.items():
        rows = tuned.setdefault(protocol, {})
        for method in methods:
            best = search(args, tuned["all"], method, protocol, log)
            row = rows.setdefault(method, {})
            if "schedule" not in row:
                row.update(best)
    path.write_text(json.dumps(tuned, indent=1) + "\n")
    save(args, "tuning", log.values())
