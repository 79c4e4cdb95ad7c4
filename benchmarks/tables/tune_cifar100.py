"""Choose the CIFAR-100 recipe on the validation split: four full-length trials a row.

The choice is written into the package. Other rows of the recipe stay as they are.
"""

import json
from collections import defaultdict

from benchmarks.runs import parse, run, save
from rwalk_avalanche.bench.recipes import TUNED

WITH_PENALTY = [
    "--lambda 1 --lr 1e-3 --repeats 4",
    "--lambda 1 --lr 2e-3 --repeats 4",
    "--lambda 0.3 --lr 1e-3 --repeats 4",
    "--lambda 1 --lr 1e-3 --repeats 1",
]
TRIALS = {
    "--method rwalk --exemplars 25": WITH_PENALTY,
    "--method builtin --exemplars 25": WITH_PENALTY,
    "--method er-ace --exemplars 25": [f"--lr {r}" for r in (2.5e-4, 5e-4, 1e-3, 2e-3)],
    "--method vanilla --exemplars 25": [
        f"--lr {rate} --repeats {repeats}"
        for rate in (5e-4, 1e-3)
        for repeats in (4, 16)
    ],
    "--method rwalk --head multi": [
        f"--lr {rate} --lambda {strength}"
        for rate in (1e-3, 2e-3)
        for strength in (10, 30)
    ],
}

if __name__ == "__main__":
    args = parse(__doc__, ["100"], "cifar100")
    commands = [
        f"run --validation --steps 3000 --batch-size 256 {r} {t}"
        for r, trials in TRIALS.items()
        for t in trials
    ]
    results = run(args, commands)
    path, rows = TUNED / "cifar100.json", defaultdict(list)
    tuned = json.loads(path.read_text())
    tuned["all"].update(steps=3000, batch_size=256)
    for result in results:
        config = result["config"]
        rows["replay" if config["exemplars"] else "multi", config["method"]].append(
            result
        )
    for (protocol, method), trials in rows.items():
        best = max(trials, key=lambda result: result["average_accuracy"])["config"]
        chosen = {
            "lr": best["lr"],
            "strength": best["lambda"],
            "repeats": best["repeats"],
        }
        tuned[protocol][method] = {k: v for k, v in chosen.items() if v is not None}
    path.write_text(json.dumps(tuned, indent=1) + "\n")
    save(args, "tuning", results)
