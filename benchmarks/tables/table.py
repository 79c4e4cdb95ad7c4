"""A dataset's table in both recipes, and their forgetting-intransigence planes.

Result files go to results/runs, and those already there are reused. The validation
trials of the tuned rows are listed in tuning_PART_DATASET.csv.
"""

from benchmarks.runs import half_size, parser, run, save
from benchmarks.tables.searches import SEARCHED_AT_HALF_SIZE, SEARCHES
from rwalk_avalanche import load_results, plot_plane
from rwalk_avalanche.results import report, rows, tables

PAPER = "compare --recipe paper"
RESNET = "run --model slim-resnet18 --bf16 --no-intransigence"
RESNET_REPLAY = f"{RESNET} --exemplars 25 --seeds 10"
RESNET_SOLVED = f"{RESNET} --solved-head --fisher kronecker --seeds 32"
# The rows that take their settings from a recipe, by dataset and then by recipe.
RECIPE_ROWS = {
    "mnist": {"paper": [f"{PAPER} --seeds 0 1 2 3 4"]},
    "cifar100": {
        "paper": [
            f"{PAPER} --methods vanilla ewc pi rwalk",
            f"{PAPER} --methods builtin --heads multi",
        ],
        "tuned": [
            f"{RESNET_SOLVED} --lambda 0.03 --lr 0.001",
            f"{RESNET_REPLAY} --lambda 1 --lr 0.002 --repeats 4",
            f"{RESNET_REPLAY} --method vanilla --lr 0.001 --repeats 16",
        ],
    },
}
PUBLISHED_PARTS = {
    "mnist": ["paper", "mlp"],
    "digits": ["mlp"],
    "permuted-mnist": ["mlp"],
    "cifar100": ["paper", "multi", "solved", "exemplars", "rivals", "tuned"],
}


def draw_plane(args, table):
    """Draw the single-head rows. Of the tuned ones, only replay is in one corner."""
    recipe = table[0].config["recipe"]
    shown = [row for row in table if row.config["head"] == "single"]
    if recipe == "tuned":
        shown = [row for row in shown if row.config["exemplars"]]
        shown = [row for row in shown if row.config["method"] != "icarl-hb1"]
    figure = plot_plane(report.labelled(shown))
    report.save_figure(figure, args.out, f"plane_{recipe}_{args.dataset}")


cli = parser(__doc__, seeds=["0"])
cli.add_argument("--parts", nargs="*", help="recipes to run, or parts to search for")
args = cli.parse_args()
folder, searches = args.out / "runs" / args.dataset, SEARCHES[args.dataset]
for part in PUBLISHED_PARTS[args.dataset] if args.parts is None else args.parts:
    if part in searches:
        trial_data = half_size(args) if part in SEARCHED_AT_HALF_SIZE else None
        results = run(args, searches[part], folder=folder, trial_data=trial_data)
        save(args, f"tuning_{part}", results.trials)
    else:
        run(args, RECIPE_ROWS[args.dataset][part], folder=folder)

sections = rows.sections(load_results(folder))
markdown = tables.as_markdown(sections)
(args.out / f"table_{args.dataset}.md").write_text(markdown, "utf-8")
for table in sections.values():
    if args.dataset == "mnist" or table[0].config["recipe"] == "paper":
        draw_plane(args, table)
