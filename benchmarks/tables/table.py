"""The paper's table in both recipes, and the forgetting-intransigence plane of each.

Result files go to results/runs, and those already there are reused.
"""

from rwalk_avalanche.bench.report import read_folder
from studies import parse

from rwalk_avalanche import plot_plane
from rwalk_avalanche.bench import tables
from rwalk_avalanche.bench.cli import main

FULL = "compare --recipe tuned", "compare --recipe paper"
SHORT = (
    "run --head multi",
    "compare --methods rwalk vanilla --exemplars 25",
    "compare --recipe paper --methods vanilla ewc pi rwalk icarl icarl-hb1",
)
args = parse(
    __doc__,
    seeds=["0", "1", "2", "3", "4"],
    short="for CIFAR-100 on a CPU: fewer tuned rows, no built-in, no intransigence",
)
folder = args.out / "runs" / args.dataset
flags = ["--dataset", args.dataset, "--data-root", args.data_root, "--out", folder]
flags += ["--jobs", args.jobs, "--device", args.device, "--seeds", *args.seeds]
flags += ["--no-intransigence"] if args.short else []
failed = [
    main([*command.split(), *map(str, flags)])
    for command in (SHORT if args.short else FULL)
]
sections = tables.sections(read_folder(folder)[0])
(args.out / f"table_{args.dataset}.md").write_text(
    tables.as_markdown(sections), "utf-8"
)
for rows in () if args.short else sections.values():
    single = {
        r.runs[0]["name"].split(",")[0]: r.runs
        for r in rows
        if r.config["head"] == "single"
    }
    name = f"plane_{rows[0].config['recipe']}_{args.dataset}.png"
    plot_plane(single).savefig(args.out / name, dpi=90)
raise SystemExit(any(failed))
