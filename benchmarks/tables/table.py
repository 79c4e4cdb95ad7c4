"""A dataset's table in both recipes, and their forgetting-intransigence planes.

Result files go to results/runs, and those already there are reused. The validation
trials of the tuned rows are listed in tuning_MODEL_DATASET.csv.
"""

from benchmarks.runs import parser, run, save
from benchmarks.tables.searches import SEARCHES
from rwalk_avalanche import load_results, plot_plane
from rwalk_avalanche.results import report, rows, tables

PAPER = "compare --recipe paper"
PAPER_ROWS = {
    "mnist": [f"{PAPER} --seeds 0 1 2 3 4"],
    "cifar100": [
        f"{PAPER} --methods vanilla ewc pi rwalk",
        f"{PAPER} --methods builtin --heads multi",
    ],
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
cli.add_argument("--parts", nargs="*", help="'paper', or models; by default all")
args = cli.parse_args()
folder, searches = args.out / "runs" / args.dataset, SEARCHES[args.dataset]
for part in ["paper", *searches] if args.parts is None else args.parts:
    if part == "paper":
        run(args, PAPER_ROWS.get(args.dataset, []), folder=folder)
    else:
        save(args, f"tuning_{part}", run(args, searches[part], folder=folder).trials)

sections = rows.sections(load_results(folder))
markdown = tables.as_markdown(sections)
(args.out / f"table_{args.dataset}.md").write_text(markdown, "utf-8")
for table in sections.values():
    if args.dataset in PAPER_ROWS and table[0].config["model"] in ("mlp", "cnn"):
        draw_plane(args, table)
