"""λ = auto against the best fixed λ among factors of ten, on the validation split."""

from benchmarks.runs import VALIDATION_SEEDS, parse, run, save

# For each protocol and method, the middle of a grid of three. The best must lie there.
MIDDLES = {
    "mnist": {
        "--head multi --lr 3e-3": {"rwalk": 1, "ewc": 1e5},
        "--exemplars 10 --lr 3e-3": {"rwalk": 0.1, "ewc": 10},
    },
    "permuted-mnist": {"--head single --steps 250 --lr 1e-3": {"rwalk": 1, "ewc": 100}},
}
args = parse(__doc__, VALIDATION_SEEDS)
commands = [
    f"run --validation {row} --method {method} "
    f"--lambda auto {middle / 10} {middle} {middle * 10}"
    for row, middles in MIDDLES[args.dataset].items()
    for method, middle in middles.items()
]
save(args, "auto_lambda", run(args, commands))
