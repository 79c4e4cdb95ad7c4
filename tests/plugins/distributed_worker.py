"""Run by test_distributed.py, under torchrun and in the test's own process."""

import runpy
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
from avalanche.distributed import DistributedHelper
from avalanche.training import Naive
from helpers import SGD, Heads, benchmark, blobs, growing, mlp, strategy, train, weights
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

from rwalk_avalanche import (
    AccuracyMatrix,
    EWCPlusPlus,
    ExemplarMemory,
    ExemplarReplayPlugin,
    GaussianMemory,
    InMemoryPlugin,
    PathIntegralPlugin,
    RWalk,
    RWalkPlugin,
    SolvedHead,
    rwalk_metrics,
)

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "docs/examples/distributed.py")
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
        [plugin, replay, InMemoryPlugin()] if case != "growing" else [plugin, replay],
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


def kronecker():
    """With one output the probes are signs, so ranks and one process agree exactly."""
    torch.manual_seed(0)
    x = torch.randn(12, 5)
    ewc = EWCPlusPlus(mlp(head=torch.nn.Linear(7, 1)), fisher="kronecker")
    share = x[DistributedHelper.rank :: DistributedHelper.world_size]
    ewc.protect(TensorDataset(share, share[:, :1]), torch.nn.functional.mse_loss)
    ewc.model[0].weight.data += 1
    plugin, data = RWalkPlugin(fisher="kronecker"), benchmark(tasks=[0, 1, 2])
    plugins = [plugin, ExemplarReplayPlugin(2)]
    s = strategy(plugins, model=Heads, cls=EXAMPLE["DistributedNaive"])
    s.train(data.train_stream)
    return ewc.penalty(ewc.model), weights(s), plugin.importance


def plain_parts():
    """The ranks have other random states, and each is given all the data."""
    torch.manual_seed(0)
    model, data = mlp(), TensorDataset(*blobs([0, 1], each=[9, 8]))
    torch.manual_seed(DistributedHelper.rank)
    exemplars, gaussians = ExemplarMemory(3, "entropy"), GaussianMemory(1, 1)
    exemplars.add(model, data), gaussians.add(model, data)
    scores = AccuracyMatrix(head="single")
    scores.evaluate(model, [data])
    return repr([part.state_dict() for part in (exemplars, gaussians, scores)])


def shards(experience):
    """This rank's sample from each half of each batch of four."""
    share = range(DistributedHelper.rank, len(experience.dataset), 2)
    return DataLoader(experience.dataset.subset(share))


class Accumulating(Naive):
    def training_epoch(self, **kwargs):
        for i, batch in enumerate(shards(self.experience)):
            self.mbatch = batch
            with nullcontext() if i % 2 else self.model.no_sync():
                self.mb_output = self.forward()
                self.loss = self.criterion()
                self._before_backward()
                (self.loss / 2).backward()
                self._after_backward()
            if i % 2:
                self._before_update()
                self.optimizer.step()
                self._after_update()
                self.optimizer.zero_grad()


def accumulate_in_plugin():
    plugin = RWalkPlugin(1, delta_t=3)
    s = train([plugin], model=lambda: DDP(mlp()), cls=Accumulating, train_epochs=1)
    s.model = s.model.module
    return weights(s), plugin.importance


def accumulate_in_any_loop():
    torch.manual_seed(0)
    model = DDP(mlp())
    rwalk, optimizer = RWalk(model.module, 1, delta_t=3), SGD(model.parameters())
    for experience in benchmark().train_stream:
        with rwalk.task(optimizer):
            for i, (x, y, _) in enumerate(shards(experience)):
                with nullcontext() if i % 2 else model.no_sync():
                    (torch.nn.functional.cross_entropy(model(x), y) / 2).backward()
                if i % 2:
                    optimizer.step()
                    optimizer.zero_grad()
    return weights(rwalk), rwalk.importance


def solved_head():
    """Each rank runs its share of the passes, around a change of the backbone."""
    torch.manual_seed(0)
    head = SolvedHead(mlp())
    for experience in benchmark().train_stream:
        with head.task(torch.utils.data.DataLoader(experience.dataset, 5)):
            head.model[0].weight.data *= 1.2
    return weights(head)


def complaints():
    from torch.distributed.fsdp import fully_shard

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        strategy([RWalkPlugin(), ExemplarReplayPlugin()])
    found = [str(warning.message) for warning in caught]
    for model in mlp, lambda: fully_shard(mlp()):
        try:
            strategy([RWalkPlugin()], model).train(benchmark().train_stream)
        except ValueError as error:
            found.append(str(error))
    return found


if __name__ == "__main__":
    EXAMPLE["main"]()
    results = {case: run(case) for case in CASES}
    results.update(random=run("growing", "entropy"), complaints=complaints())
    results.update(
        kronecker=kronecker(), plain_parts=plain_parts(), solved=solved_head()
    )
    results.update(plugin=accumulate_in_plugin(), any_loop=accumulate_in_any_loop())
    torch.save(results, Path(sys.argv[1]) / f"{DistributedHelper.rank}.pt")
    torch.distributed.destroy_process_group()
