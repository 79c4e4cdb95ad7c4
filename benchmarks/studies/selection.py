"""The four selection rules against the budget, for RWalk-S."""

from matplotlib.figure import Figure

from benchmarks.runs import ALIKE, curves, parse, run, save

BUDGETS = 2, 10, 50
args = parse(__doc__, seeds=["0", "1"])
rules = "mof", "uniform", "entropy", "plane"
row = f"run {ALIKE} --lambda 0.1"
results = run(
    args, [f"{row} --exemplars {m} --selection {r}" for r in rules for m in BUDGETS]
)
figure = Figure((6, 4), layout="constrained")
axes = figure.subplots()
curves(axes, results, "selection", "exemplars")
axes.set(xlabel="Exemplars a class", xscale="log")
axes.set_xticks(BUDGETS, map(str, BUDGETS))
axes.minorticks_off()
save(args, "selection", results, figure)
