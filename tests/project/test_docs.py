"""The docstrings' examples and the manual's commands run, and its links hold."""

import inspect
import re
import shlex
import textwrap
from pathlib import Path

import pytest
from manual import PAGES, SET_UP, blocks, execute
from sample_files import ROOT

import rwalk_avalanche
from rwalk_avalanche.bench.arguments import make_parser
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.results import report


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
