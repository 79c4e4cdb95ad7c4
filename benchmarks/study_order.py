"""How the split of classes into tasks, and their order, moves the results."""

from matplotlib.figure import Figure
from studies import PANELS, curves, parse, run, save

ORDERS = range(1, 5)
args = parse(__doc__, seeds=["0"])
figure, results = Figure((10, 4), layout="constrained"), []
panels = zip(figure.subplots(1, 2), PANELS.items(), (1, 0.1))
for axes, (title, flags), strength in panels:
    commands = [
        f"run {flags} --method {method} --class-order-seed {order}"
        for method in (f"rwalk --lambda {strength}", "vanilla")
        for order in ORDERS
    ]
    panel = run(args, commands)
    curves(axes, panel, "method", "class_order_seed")
    for line in axes.lines:
        line.set_linestyle("")
    axes.set(title=title, xlabel="Seed of the class order", xticks=ORDERS)
    results += panel
save(args, "order", results, figure)
