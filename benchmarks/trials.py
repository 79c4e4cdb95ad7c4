"""Repeat the validation runs that were made beside tune.py's search.

Each line of results/trials_DATASET.csv has the settings of one run. To try other
settings, add a line and leave its scores empty.
"""

import csv

from studies import RESULTS, parse, run, save

SETTINGS = [
    "method",
    "head",
    "steps",
    "batch_size",
    "lr",
    "schedule",
    "augment",
    "lambda",
    "alpha",
    "delta_t",
    "fisher",
    "exemplars",
    "selection",
    "mixing",
    "repeats",
]

args, results = parse(__doc__, seeds=None), []
with (RESULTS / f"trials_{args.dataset}.csv").open(encoding="utf-8-sig") as file:
    lines = list(csv.DictReader(file))
for line in lines:
    flags = [f"--{key.replace('_', '-')} {line[key]}" for key in SETTINGS if line[key]]
    results += run(args, [f"run --validation {' '.join(flags)}"], [line["seed"]])
save(args, "trials", results)
