"""Short validation runs of RWalk-S on CIFAR-100, with one change at a time."""

from benchmarks.runs import parse, run, save

ROW = "run --validation --method rwalk --exemplars 25 --lr 1e-3 --lambda 1 --repeats 1"
TRIALS = {
    "adam": [
        "--steps 500",
        "--steps 500 --repeats auto",
        "--steps 500 --fisher empirical",
        "--steps 1000 --batch-size 32",  # as many samples as the others
    ],
    "soap": [
        "--steps 250 --bf16",
        "--steps 250 --lambda 3 --bf16",
        "--steps 500 --bf16",
        "--steps 1000 --bf16",
        "--steps 1000 --lambda 3 --bf16",
        "--steps 1000 --lr 2e-3 --bf16",
        "--steps 1000 --lr 5e-4",
    ],
}
args = parse(__doc__, seeds=["100"], dataset="cifar100")
commands = [
    f"{ROW} --optimizer {optimizer} {trial}"
    for optimizer, trials in TRIALS.items()
    for trial in trials
]
save(args, "levers", run(args, commands))
