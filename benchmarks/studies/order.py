"""How the split of classes into tasks, and their order, moves the results."""

from matplotlib.figure import Figure

from benchmarks.runs import MULTI, PANELS, REPLAY, curves, parse, run, save

ORDERS = range(1, 5)
LAMBDA = {MULTI: 1, REPLAY: 0.1}
args = parse(__doc__, seeds=["0"])
figure, results = Figure((10, 4), layout="constrained"), []
for axes, (title, flags) in zip(figure.subplots(1, 2), PANELS.items()):
    commands = [
        f"run {flags} --method {method} --class-order-seed {order}"
        for method in (f"rwalk --lambda {LAMBDA[title]}", "vanilla")
        for order in ORDERS
    ]
    panel = run(args, commands)
    curves(axes, panel, "method", "class_order_seed")
    for line in axes.lines:
        line.set_linestyle("")
    axes.set(title=title, xlabel="Seed of the class order", xticks=ORDERS)
    results += panel
save(args, "order", results, figure)
