"""Short validation runs of tuned RWalk-S on CIFAR-100, with one change at a time."""

from benchmarks.runs import parse, run, save

ROW = "run --validation --method rwalk --exemplars 25"
TRIALS = [
    "--steps 500",
    "--steps 500 --repeats auto",
    "--steps 500 --fisher empirical",
    "--steps 1000 --batch-size 32",  # as many samples as the others
]
args = parse(__doc__, seeds=["100"], dataset="cifar100")
save(args, "levers", run(args, [f"{ROW} {trial}" for trial in TRIALS]))
