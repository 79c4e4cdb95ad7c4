"""Sensitivity to λ, on the validation split."""

from matplotlib.figure import Figure

from benchmarks.runs import PANELS, curves, parse, run, save

POWERS = {"rwalk": range(-3, 3), "ewc": range(0, 7), "pi": range(-3, 3)}
args = parse(__doc__, seeds=["100"])
figure, results = Figure((10, 4), layout="constrained"), []
for axes, (title, flags) in zip(figure.subplots(1, 2), PANELS.items()):
    commands = [
        f"run --validation {flags} --method {method} --lambda 1e{power}"
        for method, powers in POWERS.items()
        for power in powers
    ]
    panel = run(args, commands)
    curves(axes, panel, "method", "lambda")
    axes.set(title=title, xlabel="λ", xscale="log")
    results += panel
save(args, "lambda", results, figure)
