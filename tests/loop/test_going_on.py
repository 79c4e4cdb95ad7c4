"""Going on in a new process, from a trainer's checkpoint, or with a changed model."""

from copy import deepcopy
from pathlib import Path

import lightning
import peft
import pytest
import torch
import transformers
from helpers import ADAM, SGD, blobs, gap, mlp, through_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from rwalk_avalanche import RWalk
from rwalk_avalanche.regularisers import rollback


def steps(model, optimizer, task, count=6):
    x, y = blobs([2 * task, 2 * task + 1])
    for _ in range(count):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def fit(rwalk, task):
    optimizer = ADAM(p for p in rwalk.model.parameters() if p.requires_grad)
    with rwalk.task(optimizer):
        steps(rwalk.model, optimizer, task)
    return rwalk


def widened(layer, inputs, outputs):
    wider = nn.Linear(inputs, outputs)
    wider.weight.data[: layer.out_features, : layer.in_features] = layer.weight
    wider.bias.data[: layer.out_features] = layer.bias
    return wider


@pytest.mark.parametrize("hidden", [7, 9])
def test_a_state_follows_a_model_that_has_grown(hidden):
    rwalk = fit(RWalk(mlp(head=nn.Linear(7, 2)), 10), 0)
    model, state = rwalk.model, through_file(rwalk.state_dict())
    model[0], model[2] = widened(model[0], 5, hidden), widened(model[2], hidden, 4)
    resumed = RWalk(deepcopy(model), 10)
    resumed.load_state_dict(state)
    assert gap(fit(resumed, 1), fit(rwalk, 1)) == 0 < resumed.penalty()


@pytest.mark.parametrize("loads_inside", [False, True])
def test_the_optimizers_state_carries_the_regularisers(loads_inside):
    rwalk = fit(RWalk(mlp(), 10, delta_t=4), 0)
    with rwalk.task(optimizer := ADAM(rwalk.model.parameters())):
        steps(rwalk.model, optimizer, 1)
        model, saved = deepcopy(rwalk.model), through_file(optimizer.state_dict())
        steps(rwalk.model, optimizer, 1)
    resumed, optimizer = RWalk(model, 10, delta_t=4), ADAM(model.parameters())
    if not loads_inside:
        optimizer.load_state_dict(saved)
    with resumed.task(optimizer):
        if loads_inside:
            optimizer.load_state_dict(saved)
        steps(model, optimizer, 1)
    assert gap(resumed, rwalk) == gap(resumed.importance, rwalk.importance) == 0
    with resumed.task(optimizer):  # an earlier task's state does not undo its end
        optimizer.load_state_dict(saved)
        steps(model, optimizer, 2)
    assert resumed.state_dict()["tasks"] == 3 and len(optimizer.state) == 4


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = mlp()

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.optimizer


def test_lightning_resumes_from_its_checkpoint(tmp_path):
    def fit_with_trainer(rwalk, task, **options):
        module, data = rwalk.model, TensorDataset(*blobs([2 * task, 2 * task + 1]))
        module.optimizer = ADAM(module.parameters())
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / f"{task}-{len(options)}", "{epoch}", save_top_k=-1
        )
        quiet = dict(logger=False, enable_progress_bar=False, accelerator="cpu")
        with rwalk.task(module.optimizer):
            trainer = lightning.Trainer(max_epochs=2, callbacks=saver, **quiet)
            trainer.fit(module, DataLoader(data, 4), **options)
        return rwalk

    whole = fit_with_trainer(fit_with_trainer(RWalk(Module(), 10), 0), 1)
    path = tmp_path / "1-0/epoch=0.ckpt"
    resumed = fit_with_trainer(RWalk(Module(), 10), 1, ckpt_path=path)
    assert gap(resumed, whole) == gap(resumed.importance, whole.importance) == 0


def with_trainer(folder, most_steps, resume=None, mend=False, **options):
    """The best checkpoint is that of step 2, by a metric that says so."""
    torch.manual_seed(0)
    sizes = dict(hidden_size=8, intermediate_size=8, vocab_size=9, num_hidden_layers=1)
    config = transformers.BertConfig(num_attention_heads=2, **sizes)
    model = transformers.BertForSequenceClassification(config)
    data = [{"input_ids": torch.arange(4) + k, "labels": k % 2} for k in range(5)]
    rwalk, optimizer = RWalk(model, delta_t=3), ADAM(model.parameters())
    if not resume:
        rwalk.protect(data)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=most_steps,
        save_steps=2,
        eval_steps=2,
        eval_strategy="steps",
        metric_for_best_model="score",
        lr_scheduler_type="constant",
        use_cpu=True,
        **options,
    )
    with rwalk.task(optimizer):
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=data,
            eval_dataset=data,
            optimizers=(optimizer, None),
            compute_metrics=lambda _: {"score": -trainer.state.global_step},
        )
        trainer.train(resume)
        if mend:
            best = Path(trainer.state.best_model_checkpoint)
            optimizer.load_state_dict(torch.load(best / "optimizer.pt"))
    return rwalk


def test_the_trainer_resumes_with_its_protection(tmp_path):
    whole = with_trainer(tmp_path / "a", 6)
    resumed = with_trainer(tmp_path / "b", 6, str(tmp_path / "a/checkpoint-4"))
    assert gap(resumed, whole) == gap(resumed.importance, whole.importance) == 0
    assert resumed.penalty() == whole.penalty() > 0


def test_load_best_model_at_end_leaves_out_the_later_steps(tmp_path, monkeypatch):
    expected, best = with_trainer(tmp_path / "a", 2), {"load_best_model_at_end": True}
    assert gap(with_trainer(tmp_path / "b", 6, **best).score, expected.score) == 0
    with pytest.raises(ValueError, match="step 2 of this task were restored"):
        with_trainer(tmp_path / "b", 6, str(tmp_path / "b/checkpoint-4"), **best)
    monkeypatch.setattr(rollback, "_MOST_BYTES", 0)
    with pytest.raises(ValueError, match="optimizer.pt"):
        with_trainer(tmp_path / "c", 6, **best)
    mended = with_trainer(tmp_path / "d", 6, mend=True, **best)
    assert gap(mended.importance, expected.importance) == 0


def test_going_back_in_the_middle_of_a_task():
    def run(detour):
        torch.manual_seed(0)
        rwalk = RWalk(model := mlp(), delta_t=4)
        with rwalk.task(optimizer := SGD(model.parameters())):
            steps(model, optimizer, 0)
            if detour:
                saved = deepcopy(model.state_dict())
                steps(model, optimizer, 1)
                model.load_state_dict(saved)
            steps(model, optimizer, 0)
        return rwalk.importance

    assert gap(run(detour=True), run(detour=False)) == 0


LORA = peft.LoraConfig(r=2, target_modules=["0", "2"])


@pytest.mark.parametrize("merges", [False, True])
def test_a_replaced_adapter_is_refused(merges):
    wrapped = peft.get_peft_model(model := mlp(), LORA)
    rwalk = fit(RWalk(model), 0)
    peft.get_peft_model(
        wrapped.merge_and_unload() if merges else wrapped.unload(), LORA
    )
    with pytest.raises(ValueError, match="has been replaced or re-initialised"):
        fit(rwalk, 1)


def test_wrapping_after_a_task_is_refused():
    rwalk = fit(RWalk(mlp()), 0)
    peft.get_peft_model(rwalk.model, LORA)
    with pytest.raises(ValueError, match="now called '0.base_layer.weight'"):
        fit(rwalk, 1)


def test_adapters_after_protect_are_refused():
    known, rwalk = TensorDataset(*blobs([0, 1])), RWalk(mlp())
    rwalk.protect(known)
    wrapped = peft.get_peft_model(rwalk.model, LORA)
    with pytest.raises(ValueError, match="protect holds '0.weight', which the model"):
        fit(rwalk, 1)
    rwalk = RWalk(wrapped)
    rwalk.protect(known)
    assert fit(rwalk, 1).penalty() > 0
    wrapped.add_adapter("second", LORA)
    wrapped.set_adapter("second")
    with pytest.raises(ValueError, match="holds none of the weights that train"):
        fit(rwalk, 2)


class OwnSaving(torch.optim.SGD):
    """It saves and loads without torch's hooks, as some libraries' optimizers do."""

    def state_dict(self):
        return {"rate": self.param_groups[0]["lr"]}

    def load_state_dict(self, saved):
        self.param_groups[0]["lr"] = saved["rate"]


def test_an_optimizer_that_saves_in_its_own_way_carries_the_regulariser():
    rwalk = fit(RWalk(mlp(), 10), 0)
    with rwalk.task(optimizer := OwnSaving(rwalk.model.parameters(), 0.01)):
        steps(rwalk.model, optimizer, 1)
        model, saved = deepcopy(rwalk.model), through_file(optimizer.state_dict())
        steps(rwalk.model, optimizer, 1)
    assert optimizer.state_dict() == {"rate": 0.01}
    resumed = RWalk(model, 10)
    with resumed.task(optimizer := OwnSaving(model.parameters(), 0)):
        optimizer.load_state_dict(saved)
        steps(model, optimizer, 1)
    assert gap(resumed, rwalk) == 0 < resumed.penalty()


def with_averaging(keep, count):
    """Read the weights at every step, keep those of step 5, and go back to them."""
    torch.manual_seed(0)
    rwalk = RWalk(model := mlp(), delta_t=4)
    with rwalk.task(optimizer := SGD(model.parameters())):
        for step in range(1, count + 1):
            steps(model, optimizer, 0, count=1)
            weights = model.state_dict()
            if step == 5:
                best = keep(model, weights)
        copies = len(rwalk._session.rollback._states)
        model.load_state_dict(best)
    return rwalk.importance, copies


def cloned(weights):
    return {name: values.clone() for name, values in weights.items()}


@pytest.mark.parametrize(
    "keep",
    [
        lambda model, weights: deepcopy(weights),
        lambda model, weights: through_file(weights),
        lambda model, weights: cloned(model.state_dict()),
    ],
)
def test_averaging_keeps_no_states_and_early_stopping_works_beside_it(keep):
    importance, copies = with_averaging(keep, 30)
    assert copies == 3 and gap(importance, with_averaging(keep, 5)[0]) == 0


def test_going_back_to_weights_that_were_only_read_is_refused():
    with pytest.raises(ValueError, match="copy.deepcopy"):
        with_averaging(lambda model, weights: cloned(weights), 9)
