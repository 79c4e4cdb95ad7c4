"""Paper rows on the first author's networks, which start from wider weights.

His CNN also has a fifth convolution, and inputs on a scale of 0 to 1.
"""

from benchmarks.runs import parse, run, save

ROWS = {
    "mnist": "compare --model author-mlp --methods vanilla ewc pi rwalk",
    "cifar100": "run --model author-cnn --head multi",
}
args = parse(__doc__, seeds=["0", "1", "2"])
save(args, "first_author", run(args, [f"{ROWS[args.dataset]} --recipe paper"]))
