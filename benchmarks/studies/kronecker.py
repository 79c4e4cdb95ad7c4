"""The Kronecker penalty at its default λ, and at values around it.

They run on the validation split, and CIFAR-100's are short. For CIFAR-100 it also tries
the diagonal's and LwF's settings, at half the resolution.
"""

import numpy as np

from benchmarks.runs import VALIDATION_SEEDS, parse, run, save
from rwalk_avalanche.bench.paper.data import load_data

DIAGONAL = "run --validation"
KRONECKER = f"{DIAGONAL} --fisher kronecker"
SHORT = "--tasks 10 --steps 500 --optimizer soap --augment shift-flip --delta-t 50"
LWF = f"run --validation {SHORT} --head multi --method lwf"

args = parse(__doc__, seeds=None)
if args.dataset == "mnist":
    commands = [f"{KRONECKER} --head multi --lr 3e-3 --lambda 0.03 0.1 0.3"]
    save(args, "kronecker", run(args, commands, VALIDATION_SEEDS[:2]))
else:
    commands = [f"{KRONECKER} --head multi --steps 500 --bf16 --lambda 0.03 0.1 0.3"]
    save(args, "kronecker", run(args, commands, VALIDATION_SEEDS[:1]))
    data, half = load_data("cifar100", args.data_root), args.work / "cifar100-half.npz"
    pixels = data.x.reshape(-1, 3, 16, 2, 16, 2).mean((3, 5)).round().astype("uint8")
    x, y = (np.split(own, [data.train_size]) for own in (pixels, data.y))
    args.work.mkdir(parents=True, exist_ok=True)
    np.savez(half, x_train=x[0], y_train=y[0], x_test=x[1], y_test=y[1])
    commands = [
        f"{DIAGONAL} {SHORT} --head multi --lr 2e-3 --lambda 1 3 10 30 100",
        f"{DIAGONAL} {SHORT} --head multi --lr 1e-3 --lambda 3",
        f"{LWF} --lr 2e-3 --lambda 1 3 10 100",
        f"{LWF} --lr 5e-4 --lambda 10",
        f"{LWF} --lr 1e-3 --lambda 3 10 --optimizer adam",
        f"{DIAGONAL} {SHORT} --exemplars 25 --lr 2e-3 --lambda 1",
        f"{DIAGONAL} {SHORT} --exemplars 25 --lr 1e-3 --lambda 1",
    ]
    args.dataset = str(half)
    results, args.dataset = run(args, commands, VALIDATION_SEEDS[:1]), "cifar100"
    save(args, "halved", results)
