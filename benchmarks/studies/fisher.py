"""Does a per-sample Fisher help? Multi-head, each with λ chosen on validation."""

from benchmarks.runs import ALIKE, parse, run, save

LAMBDAS = {"ewc": (1e4, 1e5, 1e6), "rwalk": (0.3, 1, 3)}
args, results = parse(__doc__, seeds=["0", "1"]), []
for method, strengths in LAMBDAS.items():
    for fisher in "online", "empirical", "exact":
        row = f"run {ALIKE} --method {method} --fisher {fisher}"
        commands = [f"{row} --validation --lambda {s}" for s in strengths]
        trials = run(args, commands, ["100"])
        best = max(trials, key=lambda result: result["average_accuracy"])
        results += trials + run(args, [f"{row} --lambda {best['config']['lambda']}"])
save(args, "fisher", results)
