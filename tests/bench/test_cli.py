import csv
import json
import shutil
import subprocess
import sys
from statistics import fmean, stdev

import pytest
from sample_files import FIXTURES

from rwalk_avalanche import average_accuracy, forgetting, load_result
from rwalk_avalanche.bench import report, training
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.bench.published import published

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
    started, make = [], training.make_strategy

    def counted(config, *args):
        started.append(config.method)
        return make(config, *args)

    monkeypatch.setattr(training, "make_strategy", counted)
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


def test_the_papers_grid_shares_trainings_and_references(tmp_path, trainings):
    assert bench(f"compare --recipe paper {QUICK}", tmp_path) == 0
    found = results(tmp_path).values()
    as_mnist = ({**r["config"], "dataset": "mnist", "tasks": 5} for r in found)
    assert len(found) == 16 and len({published(c) for c in as_mnist} - {None}) == 13
    once = ["vanilla", "ewc", "pi", "rwalk", "builtin", "joint"]
    assert sorted(trainings) == sorted([*once, *once, "icarl"])
    for result in found:
        assert (
            result["intransigence"]
            == result["reference"][-1] - result["accuracy"][-1][-1]
        )
    assert len({json.dumps(result["accuracy"]) for result in found}) > 12
    before = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    assert bench(f"compare --recipe paper {QUICK}", tmp_path) == 0
    assert len(trainings) == 13 and before == {p: p.read_bytes() for p in before}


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
            lambda text: text.replace('"format_version": 1', '"format_version": 2'),
            "has format version 2",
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


def test_report(tmp_path):
    bench(f"run {QUICK} --seeds 0 1 2", tmp_path)
    found = list(results(tmp_path).values())
    for number, result in enumerate([*found, found[0]]):  # one is a copy
        result["config"]["dataset"] = "=a|b_<i>&"
        text = json.dumps(result, indent=2).replace("\n", "\r\n")
        (tmp_path / "own").mkdir(exist_ok=True)
        (tmp_path / f"own/{number}.json").write_text(text, encoding="utf-8-sig")
    assert main(["report", str(tmp_path / "own")]) == 0
    out, values = tmp_path / "own/report", [r["average_accuracy"] for r in found]
    cell = f"{100 * fmean(values):.1f} ± {100 * stdev(values):.1f}"
    markdown, latex = ((out / f"table.{e}").read_text("utf-8") for e in ("md", "tex"))
    assert f"| 3 | {cell} |" in markdown and r"=a\|b\_\<i\>\&" in markdown
    assert cell.replace("±", r"$\pm$") in latex and r"=a\textbar{}b\_" in latex
    (row,) = csv.DictReader((out / "table.csv").read_text("utf-8").splitlines())
    assert row["dataset"] == "'=a|b_<i>&" and row["seeds"] == "3"
    assert float(row["average_accuracy_std"]) == pytest.approx(stdev(values), rel=1e-5)
    assert len((out / "runs.csv").read_text("utf-8").splitlines()) == 4
    kinds = {path.name.split("-")[0] for path in out.glob("*/*.png")}
    assert kinds == {"matrix", "tasks", "measures", "plane"}


def test_rows_that_differ_are_not_averaged_and_say_how(tmp_path, capsys):
    for selection in "mof", "uniform":
        bench(
            f"run {QUICK} --no-intransigence --exemplars 1 --selection {selection}",
            tmp_path,
        )
    text = report.tables.as_text(
        report.tables.sections(list(results(tmp_path).values()))
    )
    assert "(selection mof)" in text and "(selection uniform)" in text


# Kills itself half-way through writing the second checkpoint.
KILLED = """
import os, signal, sys, torch
from rwalk_avalanche.bench.cli import main

def save(state, file, save=torch.save):
    save(state, file)
    if state["done"] == 2:
        file.truncate(1000)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save
main(sys.argv[1:])
"""


def test_sigkill_while_writing_a_checkpoint(tmp_path, monkeypatch):
    command = f"run {QUICK} --exemplars 2 --selection entropy --no-intransigence"
    command += " --model cnn --augment shift"
    arguments = [
        sys.executable,
        "-c",
        KILLED,
        *command.split(),
        "--out",
        tmp_path / "a",
    ]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert subprocess.run(arguments, capture_output=True).returncode == -9
    tasks, train_task = [], training._train_task
    monkeypatch.setattr(
        training, "_train_task", lambda s, k: tasks.append(k) or train_task(s, k)
    )
    assert bench(command, tmp_path / "a") == bench(command, tmp_path / "b") == 0
    assert tasks == [2, 3, 1, 2, 3] and matrices(tmp_path / "a") == matrices(
        tmp_path / "b"
    )
    assert not list((tmp_path / "a/checkpoints").iterdir())


@pytest.mark.parametrize("method", ["icarl", "builtin", "pi", "ewc"])
def test_every_kind_of_method_resumes(tmp_path, monkeypatch, method):
    command = f"run {QUICK} --method {method} --exemplars 2 --no-intransigence"
    train_task = training._train_task

    def interrupted(strategy, k):
        train_task(strategy, k)
        if k == 2:
            raise KeyboardInterrupt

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
        training, "_train_task", lambda s, k: tasks.append(k) or train_task(s, k)
    )
    monkeypatch.delattr(training, "train_references")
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
