"""A dataset's table in both recipes, and their forgetting-intransigence planes.

Result files go to results/runs, and those already there are reused.
"""

from benchmarks.runs import parse, run
from rwalk_avalanche import load_results, plot_plane
from rwalk_avalanche.results import report, summary, tables
from rwalk_avalanche.results.names import METHODS

PAPER = "compare --recipe paper"
TUNED = f"compare --methods {' '.join(METHODS)}"
ALONE = "run --no-intransigence"  # on CIFAR-100, a reference costs as much as its row
KRONECKER = "--fisher kronecker"
SMALL = [TUNED, f"run {KRONECKER} --head multi", f"run {KRONECKER} --exemplars 10"]
LONG = f"{ALONE} --exemplars 25 --lr 1e-3 --lambda 2 --repeats 1"
# No setting was chosen on the seeds of a tuned row, nor had any earlier run used them.
UNSEEN = "10 11 12 13 14"
ROWS = {
    "digits": {UNSEEN: SMALL},
    "mnist": {"0 1 2 3 4": [PAPER], UNSEEN: SMALL},
    "cifar100": {
        "0": [PAPER],
        "10": [
            f"{ALONE} --exemplars 25 --method rwalk",
            f"{ALONE} --exemplars 25 --method vanilla",
            f"{ALONE} --exemplars 25 --method builtin",
            f"{ALONE} --exemplars 25 --method er-ace --bf16",
            f"{ALONE} --head multi",
            f"{ALONE} --head multi --lambda 3 --lr 2e-3 --steps 2000",
            f"{ALONE} {KRONECKER} --exemplars 25 --steps 2000",
        ],
        "10 11": [
            f"{LONG} --steps 3000",
            f"{ALONE} {KRONECKER} --head multi --steps 2000",
        ],
        "12 13": [f"{LONG} --steps 5000"],
    },
}

args = parse(__doc__, seeds=None)
folder = args.out / "runs" / args.dataset
for seeds, commands in ROWS[args.dataset].items():
    run(args, commands, seeds.split(), folder)
sections = summary.sections(load_results(folder))
(args.out / f"table_{args.dataset}.md").write_text(
    tables.as_markdown(sections), "utf-8"
)
for rows in sections.values():
    config = rows[0].config
    single = [row for row in rows if row.config["head"] == "single"]
    if config["recipe"] == "tuned":  # the other rows would crowd these into a corner
        single = [
            row
            for row in single
            if row.config["exemplars"] and row.config["method"] != "icarl-hb1"
        ]
    has_plane = args.dataset == "mnist" or config["recipe"] == "paper"
    if has_plane and config["model"] in ("mlp", "cnn"):
        series = {name: row.runs for name, row in report.labelled(single).items()}
        name = f"plane_{config['recipe']}_{args.dataset}"
        report.save_figure(plot_plane(series), args.out, name)
