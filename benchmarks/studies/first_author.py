"""Paper rows from the starting point of the first author's code, in place of ours.

That code draws each weight from a normal of deviation 0.1, cut at two deviations, sets
each bias to 0.1, and centres CIFAR-100 on a scale of 0 to 1 without standardising it.
"""

from unittest.mock import patch

from torch import nn

from benchmarks.runs import parse, run, save
from rwalk_avalanche.bench import data, methods

ROWS = {
    "mnist": "--methods vanilla ewc pi rwalk",
    "cifar100": "--methods vanilla --exemplars 0 --heads multi single",
}
# Whether this start helps multi-head RWalk on MNIST's validation split.
TRIALS = [
    f"run --validation --head multi --steps 2000 --lr 1e-3 {flags}"
    for flags in (
        "--lambda 0.1 --schedule constant --augment none",
        "--lambda 0.3 --schedule constant --augment none",
        "--lambda 0.3 --schedule cosine --augment warp",
    )
]
args = parse(__doc__, seeds=["0", "1", "2"])
args.work /= "start"  # these runs have the configurations of ordinary ones
build_model = methods.build_model


def build_wide_model(*arguments):
    network = build_model(*arguments)
    for name, values in network.named_parameters():
        if name.endswith("bias"):
            nn.init.constant_(values, 0.1)
        else:
            nn.init.trunc_normal_(values, std=0.1, a=-0.2, b=0.2)
    return network


if args.jobs != 1:
    raise SystemExit("the other start is set in this process, so it needs --jobs 1")
centred = data._STATISTICS["cifar100"].copy()
centred[1] = 255
wide = patch.object(methods, "build_model", build_wide_model)
with wide, patch.dict(data._STATISTICS, cifar100=centred):
    results = run(args, [f"compare --recipe paper {ROWS[args.dataset]}"])
    if args.dataset == "mnist":
        results += run(args, TRIALS, ["100", "101", "102"])
save(args, "start", results)
