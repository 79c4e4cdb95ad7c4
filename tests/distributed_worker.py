"""Run by test_distributed.py, under torchrun and in the test's own process."""

import runpy
import sys
import warnings
from pathlib import Path

import torch
from avalanche.distributed import DistributedHelper
from helpers import Heads, benchmark, growing, mlp, strategy, weights

from rwalk_avalanche import (
    ExemplarReplayPlugin,
    PathIntegralPlugin,
    RWalkPlugin,
    rwalk_metrics,
)

EXAMPLE = runpy.run_path(Path(__file__).parents[1] / "docs/examples/distributed.py")
CASES = {
    "growing": (growing, None, lambda: RWalkPlugin(1, delta_t=4)),
    "heads": (Heads, [0, 1, 2], lambda: PathIntegralPlugin(0.02)),
    "exact": (mlp, None, lambda: RWalkPlugin(1, fisher="exact", fisher_samples=9)),
}


def run(case, selection="mof"):
    model, tasks, make = CASES[case]
    plugin, replay = make(), ExemplarReplayPlugin(2, selection)
    (metric,) = rwalk_metrics()
    s = strategy(
        [plugin, replay],
        model=model,
        cls=EXAMPLE["DistributedNaive"],
        metrics=[metric],
        train_mb_size=4 // DistributedHelper.world_size,
    )
    if selection != "mof":
        torch.manual_seed(DistributedHelper.rank)
    odd = benchmark(tasks=tasks, each=[4, 3]).test_stream  # shards need padding
    for k, experience in enumerate(benchmark(tasks=tasks).train_stream, 1):
        s.train(experience, shuffle=False)
        s.eval(odd[:k])
    s.model = DistributedHelper.unwrap_model(s.model)
    return {
        "weights": weights(s),
        "importance": plugin.importance,
        "exemplars": [x.tolist() for x, _, _ in replay.storage_policy.buffer],
        "matrix": metric.matrix(),
    }


def complaints():
    from torch.distributed.fsdp import fully_shard

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        strategy([RWalkPlugin(), ExemplarReplayPlugin()]).train(
            benchmark().train_stream[0]
        )
    found = [str(warning.message) for warning in caught]
    try:
        strategy([RWalkPlugin()], lambda: fully_shard(mlp())).train(
            benchmark().train_stream
        )
    except ValueError as error:
        found.append(str(error))
    return found


if __name__ == "__main__":
    EXAMPLE["main"]()
    results = {case: run(case) for case in CASES}
    results.update(random=run("growing", "entropy"), complaints=complaints())
    torch.save(results, Path(sys.argv[1]) / f"{DistributedHelper.rank}.pt")
    torch.distributed.destroy_process_group()
