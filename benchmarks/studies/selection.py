"""The four selection rules against the budget, for tuned RWalk-S."""

from matplotlib.figure import Figure

from benchmarks.runs import curves, parse, run, save

BUDGETS = 2, 10, 50
args = parse(__doc__, seeds=["0", "1"])
rules = "mof", "uniform", "entropy", "plane"
results = run(
    args, [f"run --exemplars {m} --selection {r}" for r in rules for m in BUDGETS]
)
figure = Figure((6, 4), layout="constrained")
axes = figure.subplots()
curves(axes, results, "selection", "exemplars")
axes.set(xlabel="Exemplars a class", xscale="log")
axes.set_xticks(BUDGETS, map(str, BUDGETS))
axes.minorticks_off()
save(args, "selection", results, figure)
