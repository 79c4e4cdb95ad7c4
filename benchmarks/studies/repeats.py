"""The rule of repeats="auto": (samples a class / exemplars) to which power?"""

from benchmarks.runs import parse, run, save

SAMPLES = 5400  # of a class, less the validation split
args = parse(__doc__, seeds=["100", "101"])
row = "run --validation --lambda 0.1 --lr 3e-3"
commands = [
    f"{row} --exemplars {budget} --repeats {round((SAMPLES / budget) ** power)}"
    for budget in (2, 10, 50)
    for power in (0.25, 0.5, 0.75)
]
save(args, "repeats", run(args, commands))
