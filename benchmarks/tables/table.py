"""A dataset's table in both recipes, and their forgetting-intransigence planes.

Result files go to results/runs, and those already there are reused. The trials of the
rows that have a search are listed in tuning_DATASET.csv.
"""

from benchmarks.runs import parse, run, save, search
from benchmarks.tables.searches import SEARCHES
from rwalk_avalanche import load_results, plot_plane
from rwalk_avalanche.results import report, summary, tables

PAPER = "compare --recipe paper"
REPLAY = "run --exemplars 25"
RESNET = f"{REPLAY} --model slim-resnet18 --bf16 --no-intransigence"
RIVALS = "vanilla", "builtin", "er-ace"
# The rows that have no search, by their seeds.
ROWS = {
    "mnist": {"0 1 2 3 4": [PAPER]},
    "cifar100": {
        "0": [PAPER],
        "10": [
            *(f"{REPLAY} --method {method}" for method in RIVALS),
            "run --head multi --method lwf",
            RESNET,
            f"{RESNET} --method vanilla",
        ],
        "10 11": ["run --head multi", REPLAY],
    },
}

args = parse(__doc__, seeds=None)
folder, trials = args.out / "runs" / args.dataset, []
for seeds, commands in ROWS.get(args.dataset, {}).items():
    run(args, commands, seeds.split(), folder)
for command, seeds in SEARCHES.get(args.dataset, {}).items():
    trials += search(args, command, seeds.split(), folder).trials
if trials:
    save(args, "tuning", trials)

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
