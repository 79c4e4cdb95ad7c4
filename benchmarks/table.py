"""The paper's table in both recipes, and the forgetting-intransigence plane of each.

Result files go to results/runs, and those already there are reused.
"""

from studies import parse

from rwalk_avalanche import plot_plane
from rwalk_avalanche.bench import tables
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.bench.report import read_folder

args = parse(__doc__, seeds=["0", "1", "2", "3", "4"])
folder = args.out / "runs" / args.dataset
flags = ["--dataset", args.dataset, "--data-root", args.data_root, "--out", folder]
flags += ["--jobs", args.jobs, "--device", args.device, "--seeds", *args.seeds]
failed = [
    main(["compare", "--recipe", r, *map(str, flags)]) for r in ("tuned", "paper")
]
sections = tables.sections(read_folder(folder)[0])
(args.out / f"table_{args.dataset}.md").write_text(
    tables.as_markdown(sections), "utf-8"
)
for rows in sections.values():
    single = {
        r.runs[0]["name"].split(",")[0]: r.runs
        for r in rows
        if r.config["head"] == "single"
    }
    name = f"plane_{rows[0].config['recipe']}_{args.dataset}.png"
    plot_plane(single).savefig(args.out / name, dpi=90)
raise SystemExit(any(failed))
