"""Choose the CIFAR-100 recipe on the validation split, by five trials for each rival.

A trial has a third of the recipe's steps. The choice is written into the package, and
other rows of the recipe stay as they are.
"""

import json

from benchmarks.runs import parse, run, save
from rwalk_avalanche.bench.recipes import TUNED

SHARED = {"steps": 3000, "batch_size": 256}
WITH_PENALTY = [
    "--lambda 1 --lr 1e-3 --repeats auto",
    "--lambda 1 --lr 2e-3 --repeats auto",
    "--lambda 3 --lr 1e-3 --repeats auto",
    "--lambda 1 --lr 1e-3 --repeats 1",
]
TRIALS = {
    "--method builtin --exemplars 25": [
        *WITH_PENALTY,
        "--lambda 10 --lr 1e-3 --repeats auto",
    ],
    "--method er-ace --exemplars 25": [
        f"--lr {rate}" for rate in (1e-4, 2.5e-4, 5e-4, 1e-3, 2e-3)
    ],
    "--method rwalk --exemplars 25": [
        *WITH_PENALTY,
        f"{WITH_PENALTY[0]} --fisher empirical",
    ],
    "--method vanilla --exemplars 25": [
        *(f"--lr {rate} --repeats auto" for rate in (2.5e-4, 5e-4, 1e-3, 2e-3)),
        "--lr 1e-3 --repeats 16",
    ],
    "--method rwalk --head multi": [
        f"--lr 1e-3 --lambda {strength}" for strength in (3, 30)
    ],
}

if __name__ == "__main__":
    args = parse(__doc__, ["100"], "cifar100")
    short = f"--steps {SHARED['steps'] // 3} --batch-size {SHARED['batch_size']}"
    commands = [
        f"run --validation {short} {row} {trial}"
        for row, trials in TRIALS.items()
        for trial in trials
    ]
    results = run(args, commands)
    path = TUNED / "cifar100.json"
    tuned = json.loads(path.read_text())
    tuned["all"].update(SHARED)
    for result in sorted(results, key=lambda result: result["average_accuracy"]):
        config = {**result["config"], "strength": result["config"]["lambda"]}
        protocol = "replay" if config["exemplars"] else "multi"
        tuned[protocol][config["method"]] = {  # the best of a row comes last
            key: config[key]
            for key in ("lr", "strength", "repeats", "fisher")
            if config[key] is not None
        }
    path.write_text(json.dumps(tuned, indent=1) + "\n")
    save(args, "tuning", results)
