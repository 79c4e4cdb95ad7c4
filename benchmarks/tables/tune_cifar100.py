"""Choose the CIFAR-100 recipe on the validation split, by eight trials for each rival.

A trial is short, and changes the best settings so far in one way. The choice is
written into the package, and other rows of the recipe stay as they are.
"""

import json

from benchmarks.runs import as_flags, parse, run, save
from rwalk_avalanche.bench.recipes import TUNED

TRIAL_STEPS = 200
START = {"optimizer": "soap", "lr": 1e-3}


def each(key, *values):
    return [{key: value} for value in values]


WITH_PENALTY = [
    {"strength": 1, "repeats": 1},
    *each("strength", 0.3, 3, 10),
    *each("lr", 5e-4, 2e-3),
    {"repeats": 4},
    {"optimizer": "adam"},
]
CHANGES = {
    ("replay", "rwalk"): WITH_PENALTY,
    ("replay", "builtin"): WITH_PENALTY,
    ("replay", "vanilla"): [
        *each("repeats", 2, 4, 8, 16),
        *each("lr", 2.5e-4, 5e-4, 2e-3),
        {"optimizer": "adam"},
    ],
    ("replay", "er-ace"): [
        *each("lr", 1e-3, 2.5e-4, 5e-4, 2e-3, 4e-3),
        *({"optimizer": "adam", "lr": rate} for rate in (5e-4, 1e-3, 2e-3)),
    ],
    ("multi", "rwalk"): each("strength", 30, 10, 100),  # it has no rival here
}


def search(args, protocol, method):
    """The best settings of a row, and the results of all its trials."""
    row = f"run --validation --steps {TRIAL_STEPS} --method {method}"
    row += " --exemplars 25" if protocol == "replay" else " --head multi"
    best, best_accuracy, results = START, 0, []
    for change in CHANGES[protocol, method]:
        settings = {**best, **change}
        (result,) = run(args, [f"{row} {as_flags(settings)}"])
        results.append(result)
        if result["average_accuracy"] > best_accuracy:
            best, best_accuracy = settings, result["average_accuracy"]
    return best, results


if __name__ == "__main__":
    args = parse(__doc__, ["100"], "cifar100")
    path = TUNED / "cifar100.json"
    tuned, trials = json.loads(path.read_text()), []
    for protocol, method in CHANGES:
        tuned[protocol][method], results = search(args, protocol, method)
        trials += results
    path.write_text(json.dumps(tuned, indent=1) + "\n")
    save(args, "tuning", trials)
