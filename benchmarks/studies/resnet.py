"""RWalk-S on SlimResNet18, at the CNN's settings and at others around them.

The trials are short: the first three tasks of CIFAR-100, on the validation split.
"""

import numpy as np

from benchmarks.runs import VALIDATION_SEEDS, parse, run, save
from rwalk_avalanche.bench.paper.data import load_data

CLASSES = 30
TRIAL = (
    "run --validation --model slim-resnet18 --bf16 --tasks 3 --steps 800"
    " --augment shift-flip --delta-t 50 --exemplars 25 --repeats 4 --lr 2e-3"
)

args = parse(__doc__, seeds=VALIDATION_SEEDS[:1])
data = load_data("cifar100", args.data_root)
x, y = (np.split(own, [data.train_size]) for own in (data.x, data.y))
x, y = ([own[labels < CLASSES] for own, labels in zip(part, y)] for part in (x, y))
first_tasks = args.work / f"cifar100-{CLASSES}.npz"
args.work.mkdir(parents=True, exist_ok=True)
np.savez(first_tasks, x_train=x[0], y_train=y[0], x_test=x[1], y_test=y[1])

commands = [f"{TRIAL} --lambda 0.3 1 10 100", f"{TRIAL} --lambda 1 --optimizer soap"]
args.dataset = str(first_tasks)
results, args.dataset = run(args, commands), "cifar100"
save(args, "resnet", results)
