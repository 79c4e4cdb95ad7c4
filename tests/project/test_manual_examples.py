"""Each page's examples do what its text says."""

import inspect
import json
import runpy
from pathlib import Path

import pytest
import torch
from avalanche.training.plugins import RWalkPlugin as BuiltIn
from manual import PAGES, SET_UP, blocks, execute
from sample_files import ROOT, write_mnist
from torch.nn.utils import parameters_to_vector

from rwalk_avalanche import load_results

FINE_TUNING = 0.2  # one head without replay knows the last two digits alone
RECORD_STRATEGIES = """
torch.manual_seed(0)
strategies, make_unrecorded = [], make_strategy

def make_strategy(*args, **options):
    strategies.append(make_unrecorded(*args, **options))
    return strategies[-1]
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def examples(page):
    # Those with a Trainer run in test_trainers.py.
    return [code for code in blocks(ROOT / f"docs/{page}.md") if "Trainer(" not in code]


def run(*sources):
    return execute(SET_UP, RECORD_STRATEGIES, *sources)


def accuracy(names, model):
    x, y = names["test"].tensors
    return (model.eval()(x).argmax(1) == y).float().mean()


def test_each_page_with_examples_has_a_test():
    pages = {page.stem for page in PAGES if blocks(page)} - {"index"}
    wanted = {f"test_{page.lower().replace('-', '_')}" for page in pages}
    assert wanted <= set(globals())


def test_readme(tmp_path, capsys):
    (code,) = blocks(ROOT / "README.md")
    write_mnist(tmp_path, learnable=True)
    execute(code.replace("shuffle=False", "shuffle=False, dataset_root='.'"))
    (shown,) = blocks(ROOT / "README.md", "text")
    printed = capsys.readouterr().out
    assert printed.split()[::2] == shown.split()[::2]


def test_the_demo(capsys):
    demo = runpy.run_path(ROOT / "docs/examples/permuted_digits.py")
    plain, diagonal, kronecker = demo["results"]
    assert plain["forgetting"] > diagonal["forgetting"] + 0.1
    assert kronecker["forgetting"] < 0.1 and kronecker["average_accuracy"] > 0.85
    assert len(capsys.readouterr().out.splitlines()) < 10


def test_replace_the_built_in(capsys):
    names = run(*examples("replace-the-built-in"))
    ours = inspect.signature(names["RWalkPlugin"]).parameters
    theirs = inspect.signature(BuiltIn).parameters
    assert list(ours)[:3] == list(theirs)
    assert all(ours[name].default == theirs[name].default for name in theirs)
    printed = capsys.readouterr().out.splitlines()
    reports = [line for line in printed if "'classifier.weight': tensor(" in line]
    assert len(set(reports)) == 5


def test_best_result():
    names = run(*examples("best-result"))
    replaying, counted = names["strategies"]
    assert accuracy(names, replaying.model) > FINE_TUNING + 0.5
    assert accuracy(names, counted.model) < FINE_TUNING + 0.1
    assert counted.clock.train_iterations == 5 * 20

    cnn = names["cnn"]
    bias = cnn[0].bias.detach().clone().requires_grad_()
    cnn(torch.rand(2, 3, 4, 4)).square().sum().backward()
    bias.grad = cnn[0].bias.grad.clone()
    names["optimizer"].step()
    torch.optim.Adam([bias], lr=0.001).step()
    torch.testing.assert_close(cnn[0].bias, bias)


def test_method():
    rwalk = run(*examples("method"))["rwalk"]
    fisher, score, importance = (
        parameters_to_vector(by_name.values())
        for by_name in (rwalk.fisher, rwalk.score, rwalk.importance)
    )
    torch.testing.assert_close(importance, fisher / fisher.max() + score / score.max())


def test_kronecker():
    names = run(*examples("kronecker"))
    assert names["average_accuracy"](names["metric"].matrix()) > 0.93


def test_solved_head():
    names = run(*examples("solved-head"))
    assert accuracy(names, names["strategy"].model) > FINE_TUNING + 0.6


def test_compare():
    names = run(*examples("compare"))
    single, multi = sorted(run["average_accuracy"] for run in load_results("by-hand"))
    assert single < multi == names["average_accuracy"](names["multi"].matrix())
    assert all(Path(name).stat().st_size for name in ("means.csv", "plane.pdf"))
    assert "Forgetting" in Path("log.csv").read_text("utf-8")


def test_own_loop():
    names = run(*examples("own-loop"))
    assert accuracy(names, names["model"]) > 0.8
    (saved,) = load_results("results")
    loss = names["loss"](names["model"], names["test_sets"][0])
    assert saved["average_accuracy"] == pytest.approx(loss.item())


def test_pretrained():
    (code,) = examples("pretrained")
    call = "rwalk.protect(strategy.model, train)"
    assert call in code
    start = parameters_to_vector(run()["make_strategy"]().model.parameters())
    held, free = (
        parameters_to_vector(run(variant)["strategy"].model.parameters()) - start
        for variant in (code, code.replace(call, ""))
    )
    assert held.norm() < 0.8 * free.norm()


def test_choose_lambda():
    names = run(*examples("choose-lambda"))
    first, *later = names["strategies"][0].plugins[0].lambdas
    assert first == 0 and len(later) == 4 and min(later) > 0
    first, *later = names["capacity"].held_back
    assert not any(first.values())
    assert len(later) == 4 and all(0 < task["classifier"] < 1 for task in later)
    assert Path("capacity.pdf").read_bytes().startswith(b"%PDF")


def test_no_samples():
    names = run(*examples("no-samples"))
    inputs, features = (accuracy(names, s.model) for s in names["strategies"])
    assert inputs > FINE_TUNING + 0.5 and features > FINE_TUNING + 0.2


def test_checkpoints_and_devices():
    resuming, storing = examples("checkpoints-and-devices")
    whole = run(resuming)["strategy"]
    Path("strategy.pt").unlink()
    run(resuming.replace("[done:]", "[done:2]"))
    names = run(resuming, storing)
    assert names["done"] == 2
    matrices = [s.evaluator.metrics[0].matrix() for s in (whole, names["strategy"])]
    assert matrices[0] == matrices[1]
    torch.testing.assert_close(names["rwalk"].importance, whole.plugins[0].importance)


def test_the_split_mnist_example(tmp_path, monkeypatch, capsys):
    write_mnist(tmp_path, learnable=True)
    monkeypatch.setattr("sys.argv", ["split_mnist.py", "--data-root", str(tmp_path)])
    runpy.run_path(ROOT / "docs/examples/split_mnist.py", run_name="__main__")
    accuracies = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert len(accuracies) == 5 and min(accuracies) > FINE_TUNING + 0.2


def test_the_papers_table_of_the_manual(tmp_path, monkeypatch):
    script = (ROOT / "docs/examples/paper_table.py").read_text("utf-8")
    assert blocks(ROOT / "docs/compare.md", "py")[0] == script
    assert len(script.splitlines()) <= 25
    write_mnist(tmp_path, learnable=True)
    quick = script.replace("seed=seed", "seed=seed, dataset_root='.'")
    execute(quick.replace("seeds=range(5)", "seeds=[0], trials=1"))
    table = Path("report/table.tex").read_text("utf-8")
    for name in "Vanilla-S", "RWalk-S", "ER-ACE", "DER++", "Mine":
        assert f"{{}}{name} &" in table
