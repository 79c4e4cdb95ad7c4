import ast
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import avalanche
from avalanche.training.plugins import RWalkPlugin as BuiltIn

from rwalk_avalanche import RWalkPlugin

UPSTREAM = Path(__file__).parents[2] / "upstream"
EXPORTED_TESTS = """
import runpy, sys, unittest
sys.modules["rwalk_avalanche"] = None  # the export must stand alone
runpy.run_path("examples/rwalk_mnist.py")
unittest.main("tests.training.test_rwalk")
"""


def test_the_export_works_in_a_copy_of_the_installed_avalanche(tmp_path):
    shutil.copytree(Path(avalanche.__file__).parent, tmp_path / "avalanche")
    export = runpy.run_path(UPSTREAM / "export.py")["export"]
    written = {path: (tmp_path / path).read_text("utf-8") for path in export(tmp_path)}
    assert written == {p: (tmp_path / p).read_text("utf-8") for p in export(tmp_path)}
    for text in written.values():
        ast.parse(text, feature_version=(3, 8))
        assert "rwalk_avalanche" not in text
    (tmp_path / "tests/__init__.py").touch()  # as a real checkout has
    ours = [path for path in written if "rwalk" in path]
    for command in ["-m", "black", "--check", "-t", "py38", *ours], [
        "-c",
        EXPORTED_TESTS,
    ]:
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
    assert "Ran 6 tests" in done.stderr


def test_the_faults_are_as_the_pull_request_says():
    faults = runpy.run_path(UPSTREAM / "faults.py")
    text = (UPSTREAM.parent / "docs/upstream.md").read_text("utf-8")
    for check in faults["CHECKS"]:
        theirs, ours = (
            faults["outcome"](check, plugin) for plugin in (BuiltIn, RWalkPlugin)
        )
        assert theirs != ours and f"| {theirs} | {ours} |" in text
