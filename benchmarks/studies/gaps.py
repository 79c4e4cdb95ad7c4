"""What moves the paper recipe's single-head rows: the steps, and the mixing."""

from benchmarks.runs import parse, run, save

args = parse(__doc__, seeds=["0", "1", "2"])
rows = "compare --recipe paper --heads single --methods"
commands = [
    f"{rows} vanilla ewc pi rwalk --steps 200",
    f"{rows} vanilla --exemplars 10 --mixing pooled",
]
save(args, "gaps", run(args, commands))
