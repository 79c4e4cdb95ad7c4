"""What each way of keeping distilgpt2's English costs on CLINC150's sentences.

--data-root has clinc150/data_full.json, and wikitext2/valid.txt and test.txt (S. Merity
and others, 2016). No run trains on WikiText-2. Each has a process of its own, whose
peak memory is noted. Lines already in the output are not run again.
"""

import resource
import runpy
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from benchmarks.runs import parse

EXAMPLE = Path(__file__).parents[2] / "docs/examples/language_model.py"
PLAIN = {"fisher": None, "replayed": 0}
RUNS = {  # the method, and a note for its point
    ("Before", ""): None,
    ("Plain", "rate 0.001"): PLAIN,
    ("Kronecker protect", "20"): {"replayed": 0},
    ("Replay", ""): {"fisher": None},
    ("Kronecker protect and replay", ""): {},
    ("Diagonal protect", "30"): {"fisher": "online", "replayed": 0},
    ("Plain", "0.0003"): {**PLAIN, "rate": 3e-4},
    ("Diagonal protect", "1"): {"fisher": "online", "replayed": 0, "strength": 1},
    ("Kronecker protect", "100"): {"replayed": 0, "strength": 100},
    ("Plain", "0.003"): {**PLAIN, "rate": 3e-3},
}
SPLITS = {"validation": ("val", "valid"), "test": ("test", "test")}


def run(args, options):
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    tokenizer = AutoTokenizer.from_pretrained(example.MODEL)
    model = AutoModelForCausalLM.from_pretrained(example.MODEL)
    root, cached = args.data_root.expanduser(), args.work / "own_text.pt"

    def clinc(split, count):
        text = example.sentences(root / "clinc150/data_full.json", split)
        return example.blocks(tokenizer, text, count)

    set_seed(0)
    if not cached.exists():
        torch.save(example.own_text(model, 128), cached)
    if options is not None:
        set_seed(0)
        model, samples = example.with_lora(model), torch.load(cached, weights_only=True)
        example.fine_tune(model, clinc("train", 320), samples, **options)
    line = {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}
    for split, (of_clinc, of_wiki) in SPLITS.items():
        text = (root / f"wikitext2/{of_wiki}.txt").read_text("utf-8")
        sets = {"new": clinc(of_clinc, 32), "wiki": example.blocks(tokenizer, text, 48)}
        with torch.no_grad():
            for name, data in sets.items():
                line[f"{split}_{name}"] = example.loss(model.eval(), data).item()
    return line


def draw(table):
    figure = Figure((6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    table = table.assign(rise=table.test_wiki - table.test_wiki[0])[1:]
    for (name, rows), marker in zip(table.groupby("method", sort=False), "osD^v"):
        rows = rows.sort_values("rise")
        axes.plot(rows.rise, rows.test_new, marker=marker, label=name)
        for row in rows.itertuples():
            point, offset = (row.rise, row.test_new), {"textcoords": "offset points"}
            side, x = ("right", -6) if name.startswith("Diagonal") else ("left", 8)
            axes.annotate(row.note, point, (x, -2), size=8, ha=side, **offset)
    axes.set_xlabel("Rise of the loss on WikiText-2 (nats)")
    axes.set_ylabel("Loss on CLINC150 (nats)")
    axes.margins(0.1)
    axes.legend()
    return figure


if __name__ == "__main__":
    args = parse(__doc__, seeds=None)
    args.work.mkdir(parents=True, exist_ok=True)
    output = args.out / "language_model.csv"
    table = pd.DataFrame(columns=["method", "note"])
    if output.exists():
        table = pd.read_csv(output, dtype={"note": str}, keep_default_na=False)
    for (method, note), options in RUNS.items():
        if (method, note) not in zip(table.method, table.note):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                line = process.submit(run, args, options).result()
            line = pd.DataFrame([{"method": method, "note": note, **line}]).round(3)
            table = pd.concat([table, line], ignore_index=True)
            table.to_csv(output, index=False)
    draw(table).savefig(args.out / "language_model.png", dpi=90)
    print(table.to_string())
