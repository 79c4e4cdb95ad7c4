import ast
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import avalanche
from avalanche.training.plugins import RWalkPlugin as BuiltIn
from helpers import benchmark, train
from sample_files import ROOT

from rwalk_avalanche import RWalkPlugin, save_checkpoint

UPSTREAM = ROOT / "upstream"
PAGES = {
    "training": "ParametricBuffer ClosestToCenterSelectionStrategy "
    "GDumbPlugin RWalkPlugin",
    "evaluation": "forgetting_metrics",
}
IN_AVALANCHE = """
import sys, unittest
sys.modules["rwalk_avalanche"] = None  # the patches must not need this package
from avalanche.checkpointing import maybe_load_checkpoint
from tests.training.test_rwalk import benchmark, strategy

learner, _ = maybe_load_checkpoint(strategy(), "built-in.pt")
learner.train(benchmark().train_stream[1])
assert learner.plugins[0].penalty() > 0
unittest.main(None, argv=["", "discover", "-s", "tests", "-t", "."])
"""


def test_the_patches_apply_alone_and_together_and_pass_their_tests(
    tmp_path, monkeypatch
):
    """The checkout is the installed Avalanche, with stand-ins for two of its pages."""
    checkout = tmp_path / "checkout"
    source, junk = Path(avalanche.__file__).parent, shutil.ignore_patterns(
        "__pycache__"
    )
    shutil.copytree(source, checkout / "avalanche", ignore=junk)
    for folder in "tests", "tests/training", "tests/evaluation", "docs":
        (checkout / folder).mkdir()
        (checkout / folder / "__init__.py").touch()
    for page, names in PAGES.items():
        entries = (f"    {name}\n" + "\n" * 8 for name in names.split())
        (checkout / f"docs/{page}.rst").write_text("".join(entries))
    for role in "AUTHOR", "COMMITTER":
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.org")

    def run(*command):
        done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return done

    for path in checkout.rglob("*.py"):  # the wheel has CRLF, and the repository LF
        path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n"))
    for command in ["init"], ["add", "."], ["commit", "-m", "Avalanche"]:
        run("git", *command)
    monkeypatch.syspath_prepend(UPSTREAM)
    patches = runpy.run_path(UPSTREAM / "export.py")["export"](checkout, tmp_path)
    for patch in patches:
        run("git", "apply", "--check", patch)
    run("git", "am", *patches)
    changed = run("git", "diff", "--name-only", "HEAD~3", "--", "*.py").stdout.split()
    for path in changed:
        ast.parse((checkout / path).read_text("utf-8"), feature_version=(3, 8))
    run(
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--select=F401,F811,F821",
        *(p for p in changed if "__init__" not in p),
    )
    assert "PerClassBuffer" in (checkout / "docs/training.rst").read_text()
    save_checkpoint(
        train([BuiltIn()], benchmark().train_stream[:1]), checkout / "built-in.pt"
    )
    assert "Ran 7 tests" in run(sys.executable, "-c", IN_AVALANCHE).stderr


def test_the_faults_are_as_the_first_patch_says():
    faults = runpy.run_path(UPSTREAM / "faults.py")
    text = (UPSTREAM / "messages/1-rwalk.txt").read_text("utf-8")
    for check in faults["CHECKS"]:
        theirs, ours = (
            faults["outcome"](check, plugin) for plugin in (BuiltIn, RWalkPlugin)
        )
        assert theirs != ours and f"| {theirs} | {ours} |" in text
