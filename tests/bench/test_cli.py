import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from statistics import fmean, stdev

import pytest
import torch
from avalanche.training import Naive
from avalanche.training.plugins import RWalkPlugin
from sample_files import FIXTURES, rows

from rwalk_avalanche import (
    average_accuracy,
    forgetting,
    load_result,
    load_results,
    save_result,
)
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.bench.engine import training
from rwalk_avalanche.bench.paper import recipes, session
from rwalk_avalanche.results import report
from rwalk_avalanche.results.published import published

QUICK = "--steps 4 --delta-t 2 --batch-size 16 --tasks 3"


def bench(command, out):
    return main([*command.split(), "--out", str(out)])


def results(folder):
    return {path.stem: load_result(path) for path in sorted(folder.glob("*.json"))}


def matrices(folder):
    return {stem: result["accuracy"] for stem, result in results(folder).items()}


@pytest.fixture
def trainings(monkeypatch):
    """The method of each training that starts."""
    started, make = [], session.make_strategy

    def counted(config, *args):
        started.append(config.method)
        return make(config, *args)

    monkeypatch.setattr(session, "make_strategy", counted)
    return started


def test_help_does_not_import_torch():
    code = (
        "import atexit, sys; from rwalk_avalanche.bench.cli import main;"
        "atexit.register(lambda: print({'torch', 'numpy'} & set(sys.modules)));"
        "main(['run', '--help'])"
    )
    text = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "--exemplars" in text and text.endswith("set()\n")


def test_default_run_learns_and_writes_one_full_file(tmp_path, capsys):
    assert bench("run --no-intransigence", tmp_path) == 0
    (result,) = results(tmp_path).values()
    assert result["format_version"] == 1 and result["seconds"] > 0
    assert result["average_accuracy"] == average_accuracy(result["accuracy"]) > 0.97
    assert result["forgetting"] == forgetting(result["accuracy"])
    assert result["config"]["method"] == "rwalk" and "torch" in result["versions"]
    printed = capsys.readouterr()
    assert (
        f"{100 * result['average_accuracy']:.1f}" in printed.out
        and "100%" in printed.err
    )


def test_the_default_grid_has_the_papers_rows_and_shares_trainings(tmp_path, trainings):
    assert bench(f"compare --recipe paper {QUICK}", tmp_path) == 0
    found = results(tmp_path).values()
    as_mnist = ({**r["config"], "dataset": "mnist", "tasks": 5} for r in found)
    assert len(found) == 16 and len({published(c) for c in as_mnist} - {None}) == 13
    once = ["vanilla", "ewc", "pi", "rwalk", "builtin", "joint"]
    assert sorted(trainings) == sorted([*once, *once, "icarl"])
    assert len({json.dumps(result["accuracy"]) for result in found}) > 12


def test_a_files_intransigence_is_its_reference_less_its_last_accuracy(tmp_path):
    bench(f"run {QUICK}", tmp_path)
    (result,) = results(tmp_path).values()
    expected = result["reference"][-1] - result["accuracy"][-1][-1]
    assert result["intransigence"] == expected


def test_a_repeated_command_trains_nothing_and_changes_no_file(tmp_path, trainings):
    bench(f"run {QUICK}", tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    assert bench(f"run {QUICK}", tmp_path) == 0
    assert trainings == ["rwalk", "joint"]
    assert before == {path: path.read_bytes() for path in before}


def test_one_seed_gives_one_result_however_it_is_run(tmp_path):
    flags = f"{QUICK} --recipe paper --no-intransigence --exemplars 0"
    bench(f"compare --methods pi --seeds 0 1 --jobs 2 {flags}", tmp_path / "a")
    for head in "single", "multi":
        bench(f"run --method pi --head {head} --seeds 1 0 {flags}", tmp_path / "b")
    first = matrices(tmp_path / "a")
    assert first == matrices(tmp_path / "b")
    assert len(set(map(json.dumps, first.values()))) == 4


def test_changed_settings_get_their_own_files_and_references(tmp_path, trainings):
    changes = ["", "--lambda 7", "--lr 0.5", "--class-order-seed 1", "--fisher exact"]
    for change in changes:
        bench(f"run {QUICK} {change}", tmp_path)
    assert len(results(tmp_path)) == trainings.count("rwalk") == len(changes)
    assert trainings.count("joint") == 3


def test_references_can_be_added_later(tmp_path, trainings):
    found = []
    for flag in "--no-intransigence", "", "--intransigence all", "--no-intransigence":
        bench(f"run {QUICK} {flag}", tmp_path)
        found += [result["reference"] for result in results(tmp_path).values()]
    assert found[:2] == [None, [None, None, found[2][2]]]
    assert (
        None not in found[2] and found[3] == found[2] and trainings.count("rwalk") == 1
    )


def test_one_failed_run_does_not_lose_the_others(tmp_path, capsys):
    # The built-in turns to NaN after a task shorter than its window.
    flags = f"--heads multi --no-intransigence {QUICK} --delta-t 9 --lambda 7"
    assert bench(f"compare --methods builtin vanilla {flags}", tmp_path) == 1
    assert [r["config"]["method"] for r in results(tmp_path).values()] == ["vanilla"]
    assert "and λ=7" in capsys.readouterr().err


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (
            lambda text: text.replace('"accuracy": [[', '"accuracy": [[5, '),
            "is damaged",
        ),
        (
            lambda text: text.replace('"format_version": 1', '"format_version": 3'),
            "has format version 3",
        ),
    ],
)
def test_a_bad_result_file_is_named_and_kept(
    tmp_path, capsys, monkeypatch, edit, message
):
    monkeypatch.setattr(report, "_draw", lambda *_: None)
    command = f"run {QUICK} --no-intransigence --seeds 0 1"
    bench(command, tmp_path)
    path = min(tmp_path.glob("*.json"))
    bad = edit(path.read_text())
    path.write_text(bad)
    for arguments in [*command.split(), "--out", str(tmp_path)], [
        "report",
        str(tmp_path),
    ]:
        capsys.readouterr()
        assert main(arguments) == 1
        printed = capsys.readouterr()
        assert f"{path} {message}" in printed.err and "RWalk, multi-head" in printed.out
    assert path.read_text() == bad


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """Three seeds and a copy of one, saved as Windows would, with an awkward name."""
    trained, folder = tmp_path_factory.mktemp("runs"), tmp_path_factory.mktemp("saved")
    bench(f"run {QUICK} --seeds 0 1 2", trained)
    found = list(results(trained).values())
    for number, result in enumerate([*found, found[0]]):
        result["config"]["dataset"] = "=a|b_<i>&"
        text = json.dumps(result, indent=2).replace("\n", "\r\n")
        (folder / f"{number}.json").write_text(text, encoding="utf-8-sig")
    assert main(["report", str(folder)]) == 0
    return folder / "report", [result["average_accuracy"] for result in found]


def test_a_report_averages_the_seeds_and_counts_a_copy_once(reported):
    out, values = reported
    cell = f"{100 * fmean(values):.1f} ± {100 * stdev(values):.1f}"
    assert f"| 3 | {cell} |" in (out / "table.md").read_text("utf-8")
    assert cell.replace("±", r"$\pm$") in (out / "table.tex").read_text("utf-8")
    (row,) = rows(out / "table.csv")
    assert float(row["average_accuracy_std"]) == pytest.approx(stdev(values), rel=1e-5)
    assert len(rows(out / "runs.csv")) == 3


@pytest.mark.parametrize(
    "file, escaped",
    [
        ("table.md", r"=a\|b\_\<i\>\&"),
        ("table.tex", r"=a\textbar{}b\_"),
        ("table.csv", "'=a|b_<i>&"),
    ],
)
def test_a_report_keeps_a_users_text_as_text(reported, file, escaped):
    out, _ = reported
    assert escaped in (out / file).read_text("utf-8")


def test_a_report_draws_only_the_figures_that_compare_methods(reported):
    out, _ = reported
    assert sorted(path.name for path in out.glob("*/*")) == [
        f"{figure}-multi.{kind}"
        for figure in ("measures", "plane")
        for kind in ("pdf", "png")
    ]


def test_a_new_report_removes_old_figures_and_no_other_file(tmp_path):
    save_result(tmp_path, "Mine", [[0.9]])
    folder = tmp_path / "report/1-a"
    folder.mkdir(parents=True)
    (folder / "matrix-9-gone.png").touch()
    (folder / "mine.png").touch()
    assert main(["report", str(tmp_path)]) == 0
    assert [path.name for path in folder.iterdir()] == ["mine.png"]


def test_an_unknown_column_is_refused_before_any_training(tmp_path, trainings, capsys):
    assert bench(f"run {QUICK} --columns acuracy", tmp_path) == 1
    assert "no column 'acuracy'" in capsys.readouterr().err and not trainings


def test_rows_that_differ_are_not_averaged_and_say_how(tmp_path, capsys):
    for selection in "mof", "uniform":
        bench(
            f"run {QUICK} --no-intransigence --exemplars 1 --selection {selection}",
            tmp_path,
        )
    lines = [line.split() for line in str(load_results(tmp_path)).splitlines()]
    assert "Selection" in lines[1]
    assert "mof" in lines[2] + lines[3] and "uniform" in lines[2] + lines[3]


def die_in_the_second_checkpoint(command, out):
    def save(state, file, save=torch.save):
        save(state, file)
        if state["done"] == 2:
            file.truncate(1000)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save
    bench(command, out)


def test_sigkill_while_writing_a_checkpoint(tmp_path, monkeypatch):
    command = f"run {QUICK} --exemplars 2 --selection entropy --no-intransigence"
    command += " --model cnn --augment shift"
    child = multiprocessing.get_context("fork").Process(
        target=die_in_the_second_checkpoint, args=(command, tmp_path / "a"), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == -signal.SIGKILL
    tasks, train_task = [], training._train_task
    monkeypatch.setattr(
        training, "_train_task", lambda *a: tasks.append(a[-1]) or train_task(*a)
    )
    assert bench(command, tmp_path / "a") == bench(command, tmp_path / "b") == 0
    assert tasks == [2, 3, 1, 2, 3] and matrices(tmp_path / "a") == matrices(
        tmp_path / "b"
    )
    assert not list((tmp_path / "a/checkpoints").iterdir())


@pytest.mark.parametrize("method", ["icarl", "builtin", "pi", "ewc", "der++"])
def test_every_kind_of_method_resumes(tmp_path, monkeypatch, method):
    command = f"run {QUICK} --method {method} --exemplars 2 --no-intransigence"
    train_task = training._train_task

    def interrupted(*arguments):
        seconds = train_task(*arguments)
        if arguments[-1] == 2:
            raise KeyboardInterrupt
        return seconds

    with monkeypatch.context() as patch:
        patch.setattr(training, "_train_task", interrupted)
        assert bench(command, tmp_path / "a") == 130
    assert bench(command, tmp_path / "a") == bench(command, tmp_path / "b") == 0
    assert matrices(tmp_path / "a") == matrices(tmp_path / "b")


def test_a_stored_folder_is_continued(tmp_path, monkeypatch):
    """It has a result, a reference for each of two seeds, and seed 1's checkpoint."""
    out = shutil.copytree(FIXTURES / "bench-v1", tmp_path / "out")
    tasks, train_task = [], training._train_task
    monkeypatch.setattr(
        training, "_train_task", lambda *a: tasks.append(a[-1]) or train_task(*a)
    )
    monkeypatch.delattr(session, "train_reference")
    assert bench(STORED.format(out), out) == 0
    first, second = results(out).values()
    assert tasks == [2] and first == load_result(
        next((FIXTURES / "bench-v1").glob("*.json"))
    )
    assert second["accuracy"][0] == [1.0] and second["intransigence"] is not None


STORED = (
    "run --dataset {}/tiny.npz --recipe paper --method vanilla "
    "--exemplars 1 --steps 20 --batch-size 4 --seeds 0 1"
)


def test_several_lambdas_give_a_row_each_and_reuse_is_said(tmp_path, capsys):
    bench(f"run {QUICK} --no-intransigence --lambda 2", tmp_path)
    assert "Reused" not in capsys.readouterr().out
    bench(
        f"compare {QUICK} --no-intransigence "
        "--methods rwalk vanilla --heads multi --lambda 2 3",
        tmp_path,
    )
    assert sorted(str(r["config"]["lambda"]) for r in results(tmp_path).values()) == [
        "2.0",
        "3.0",
        "None",
    ]
    assert "Reused: RWalk, multi-head, seeds 0" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["er-ace", "der++", "gdumb"])
def test_peers_have_the_same_memory_steps_and_augmentation(
    tmp_path, monkeypatch, method
):
    sizes, augmented, train_task = [], [], training._train_task

    def measured(running, *arguments):
        seconds, strategy = train_task(running, *arguments), running.strategy
        (owner,) = (
            o for o in (strategy, *strategy.plugins) if hasattr(o, "storage_policy")
        )
        sizes.append(
            (len(owner.storage_policy.buffer), strategy.clock.train_iterations)
        )
        return seconds

    monkeypatch.setattr(training, "_train_task", measured)
    monkeypatch.setitem(
        session.AUGMENTATIONS, "warp", lambda x: augmented.append(len(x)) or x
    )
    flags = f"{QUICK} --method {method} --exemplars 2 --augment warp --no-intransigence"
    assert bench(f"run {flags}", tmp_path) == 0
    assert sizes == [(8, 4), (14, 8), (20, 12)]
    replayed = {"gdumb": 0, "der++": 8 + 14, "er-ace": 14 + 16}[method]
    assert sum(augmented) == 12 * 16 + 4 * replayed


def test_a_reference_has_its_rows_budget_and_replaces_one_that_had_not(
    tmp_path, monkeypatch
):
    (tmp_path / "digits.json").write_text(
        json.dumps(
            {
                "all": {"steps": 2, "augment": "warp"},
                "multi": {"rwalk": {"steps": 3, "augment": "none"}},
            }
        )
    )
    monkeypatch.setattr(recipes, "TUNED", tmp_path)
    out = tmp_path / "out"
    bench("run --tasks 2", out)
    (path,) = out.glob("*.json")
    right = load_result(path)
    assert (
        right["reference_config"]["steps"],
        right["reference_config"]["augment"],
    ) == (3, "none")
    wrong = {**right["reference_config"], "steps": 2}
    path.write_text(
        json.dumps({**right, "reference_config": wrong, "reference": [None, 0.1]})
    )
    assert "I is wrong" in str(load_results(out))
    bench("run --tasks 2", out)
    assert load_result(path) == right


def test_a_checkpoint_with_a_flipped_byte_is_named(tmp_path, capsys):
    out = shutil.copytree(FIXTURES / "bench-v1", tmp_path / "out")
    (path,) = out.glob("checkpoints/*.pt")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert bench(STORED.format(out), out) == 1
    assert f"{path.name} (" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--batch-size", "--repeats", "--steps", "--tasks"])
def test_absurd_sizes_are_refused_by_name(flag, capsys):
    with pytest.raises(SystemExit):
        main(["run", flag, str(10**9)])
    assert f"argument {flag}: must be in" in capsys.readouterr().err


def test_auto_lambda_and_gaussians(tmp_path):
    assert bench(f"run {QUICK} --lambda auto 1 --gaussians", tmp_path) == 0
    table = load_results(tmp_path)
    auto = next(result for result in table if result["config"]["lambda"] == "auto")
    assert auto["name"] == "RWalk-G, single-head" and len(auto["lambdas"]) == 3
    assert "auto" in str(table) and "gaussians" not in auto["reference_config"]


def test_a_rows_optimizer_trains_it_and_its_reference(tmp_path, monkeypatch, capsys):
    recipe = {"all": {"steps": 2}, "multi": {"rwalk": {"optimizer": "soap"}}}
    (tmp_path / "digits.json").write_text(json.dumps(recipe))
    monkeypatch.setattr(recipes, "TUNED", tmp_path)
    used, make = [], session.make_strategy

    def recorded(*arguments):
        strategy = make(*arguments)
        used.append(type(strategy.optimizer).__name__)
        return strategy

    monkeypatch.setattr(session, "make_strategy", recorded)
    out = tmp_path / "out"
    for flags in "--model cnn", "--model cnn --optimizer adam", "", "--optimizer adam":
        assert bench(f"run --tasks 2 {flags}", out) == 0
    assert used == 2 * ["ConvSOAP"] + 4 * ["Adam"]  # the last command is a repeat
    stored = [result["config"].get("optimizer", "") for result in results(out).values()]
    assert sorted(stored) == ["", "", "soap"]
    assert bench("run --optimizer soap", out) == 1
    assert "needs a model with convolutions" in capsys.readouterr().err


@pytest.mark.parametrize(
    "model, asked, expected",
    [("cnn", None, "soap"), ("resnet18", None, None), ("resnet18", "soap", "soap")],
)
def test_the_recipes_optimizer_is_for_small_cnns(model, asked, expected):
    options = dict(dataset="cifar100", data_sha256="", tasks=10, validation=False)
    options.update(model=model, recipe="tuned", device="cpu", bf16=False)
    config = recipes.make_config({**options, "optimizer": asked}, "pi", "multi", 0, 0)
    assert config.optimizer == expected


def test_the_peers_losses(tmp_path, monkeypatch):
    notes, backward = [], Naive.backward

    def noted(s):
        (gradient,) = torch.autograd.grad(s.loss, s.mb_output, retain_graph=True)
        teachers = [p.lwf.prev_model for p in s.plugins if hasattr(p, "lwf")]
        notes.append(
            [int(gradient.any(0).sum()), *(t and t.training for t in teachers)]
        )
        backward(s)

    monkeypatch.setattr(Naive, "backward", noted)
    quick = "run --tasks 2 --steps 2 --no-intransigence --method"
    assert (
        bench(f"{quick} icarl", tmp_path)
        == bench(f"{quick} lwf --model cnn", tmp_path)
        == 0
    )
    assert notes[1::2] == [[5], [10], [5, None], [10, False]]


def test_the_built_ins_extra_pass_is_masked(tmp_path, monkeypatch):
    reached, update = [], RWalkPlugin._update_grad

    def noted(self, s):
        update(self, s)
        reached.append(int(self.iter_grad["classifier.bias"].data.ne(0).sum()))

    monkeypatch.setattr(RWalkPlugin, "_update_grad", noted)
    flags = "--tasks 2 --steps 10 --no-intransigence --method builtin --exemplars 2"
    assert bench(f"run {flags}", tmp_path) == 0 and reached[0] == 5


@pytest.mark.parametrize("flags", ["--method icarl", "--model cnn --optimizer soap"])
def test_a_stored_run_of_a_corrected_row_is_not_reused(
    tmp_path, monkeypatch, capsys, flags
):
    command = f"run {QUICK} --no-intransigence --head single {flags}"
    with monkeypatch.context() as patch:
        patch.setattr("rwalk_avalanche.bench.paper.config.revision_of", lambda _: None)
        assert bench(command, tmp_path) == 0
    assert "predate a correction" in capsys.readouterr().out
    assert bench(command, tmp_path) == 0 and len(list(tmp_path.glob("*.json"))) == 2
    assert "predate" not in capsys.readouterr().out
