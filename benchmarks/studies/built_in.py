"""Which of the built-in's readings matters: its tiny ε, or its F at every step?

Both scale by the maximum. All runs are on the validation split.
"""

from benchmarks.runs import VALIDATION_SEEDS, parse, run, save

READINGS = ["--method builtin", "", "--eps 1.2e-7", "--delta-t 1"]
ROWS = ["--head multi --lambda 1", "--exemplars 10 --lambda 0.1"]
args = parse(__doc__, VALIDATION_SEEDS)
if args.dataset == "digits":  # its validation split has 131 samples
    args.seeds = [str(seed) for seed in range(100, 106)]
commands = [
    f"run --validation --lr 3e-3 {row} {reading}"
    for row in ROWS
    for reading in READINGS
]
save(args, "built_in", run(args, commands))
