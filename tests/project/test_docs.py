"""The code in the README, the docs and the docstrings runs."""

import inspect
import json
import re
import runpy
import shlex
import textwrap
from pathlib import Path

import pytest
from sample_files import ROOT, write_mnist

import rwalk_avalanche
from rwalk_avalanche.bench.arguments import make_parser
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.results import report

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def execute(*sources):
    namespace = {}
    for source in sources:
        exec(source, namespace)
    return namespace


SET_UP = blocks(ROOT / "docs/index.md", "python")[0]
LOADERS = """
network = SimpleMLP(input_size=64)
loaders = [torch.utils.data.DataLoader(e.dataset, 32) for e in benchmark.train_stream]
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readme_example_is_the_demo_and_shows_what_the_penalty_buys(capsys):
    (code,) = blocks(ROOT / "README.md", "python")
    assert code == (ROOT / "docs/examples/permuted_digits.py").read_text("utf-8")
    plain, diagonal, kronecker = execute(code)["results"]
    assert plain["forgetting"] > diagonal["forgetting"] + 0.1
    assert kronecker["forgetting"] < 0.1 and kronecker["average_accuracy"] > 0.85
    assert len(capsys.readouterr().out.splitlines()) < 10


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES[1:] if blocks(p, "python") not in ([], [SET_UP])],
    ids=lambda p: p.name,
)
def test_python_in_the_docs(page):
    # The examples with a Trainer run in test_trainers.py.
    examples = [block for block in blocks(page, "python") if "Trainer(" not in block]
    assert set(execute(SET_UP, LOADERS, *examples)) > set(execute(SET_UP, LOADERS))


@pytest.mark.parametrize("name", rwalk_avalanche.__all__)
def test_each_public_name_has_an_example_that_runs(name, monkeypatch):
    example = inspect.getdoc(getattr(rwalk_avalanche, name)).split("Example::")[1]
    assert name in example
    monkeypatch.setattr(report, "_draw", lambda *_: None)
    Path("results").mkdir()
    stored = next((ROOT / "tests/fixtures/bench-v1").glob("*.json"))
    Path("results/run.json").write_bytes(stored.read_bytes())
    execute(SET_UP, textwrap.dedent(example))


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    words = (shlex.split(line, comments=True) for line in lines)
    return [w[1:] for w in words if w and w[0].endswith("rwalk-bench")]


def test_commands_in_the_docs(monkeypatch):
    monkeypatch.setattr(report, "_draw", lambda *_: None)
    for command in (command for page in PAGES for command in commands(page)):
        args = make_parser().parse_args(command)
        if args.command == "report":
            assert main(command) == 0
        elif args.dataset == "digits":
            assert main([*command, "--steps=2", "--seeds=0", "--jobs=1"]) == 0
    assert Path("results/report/table.tex").exists()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_split_mnist_example(tmp_path, monkeypatch, capsys):
    write_mnist(tmp_path)
    monkeypatch.setattr("sys.argv", ["split_mnist.py", "--data-root", str(tmp_path)])
    runpy.run_path(ROOT / "docs/examples/split_mnist.py", run_name="__main__")
    accuracies = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert len(accuracies) == 5 and all(0 <= a <= 1 for a in accuracies)
