"""Write three patches for Avalanche, each of which stands alone, from this package.

    python upstream/export.py PATH/TO/avalanche-checkout FOLDER

The checkout is only read. Apply a patch with `git am`. Its author is your git identity.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import libcst
from gather import LeaveOut, Source, gather

HERE = Path(__file__).resolve().parent
PACKAGE = HERE.parent / "rwalk_avalanche"


class Patch(NamedTuple):
    module: str  # that it writes, in Avalanche
    summary: str
    names: dict  # by our module
    listed: (
        tuple  # a page of the docs, the entry to follow, and the names to list there
    )
    left_out: tuple = ()  # whatever mentions these names goes
    arguments: tuple = ()  # and so do these arguments
    edits: tuple = ()  # (our module, a pattern, its replacement)


PATCHES = {
    "1-rwalk": Patch(
        "avalanche.training.plugins.rwalk",
        "Riemannian Walk (Chaudhry et al., 2018), EWC++ and the path integral.",
        {
            "plugins.regularisers": [
                "RWalkPlugin",
                "EWCPlusPlusPlugin",
                "PathIntegralPlugin",
            ]
        },
        ("training", {"RWalkPlugin": ["EWCPlusPlusPlugin", "PathIntegralPlugin"]}),
        (
            *("_fisher_kind", "_fisher_samples", "kinds", "_per_sample_fisher"),
            *("protect", "_protect", "_protection", "_penalty_terms"),
            *("lambdas", "_lambdas", "_choose_lambda", "_check_lambda"),
            *("_earlier_weights", "_follow_early_stopping", "_roll_back", "in_trials"),
            *("_consolidated_at", "_last_task_steps", "_experience_ended"),
            *(
                "before_training_epoch",
                "after_training_epoch",
                "before_forward",
                "after_forward",
            ),
        ),
        ("fisher", "fisher_samples", "per_sample_fisher", "_per_sample_fisher"),
        (
            ("core.methods", r"self._check_lambda\((\w+)\)", r'check_number("\1", \1)'),
            ("core.methods", r"float \| str", "float"),
            (
                "core.regulariser",
                r"(?s)given = getattr.*?else given",
                "return getattr(self, self._lambda_name)",
            ),
            (
                "core.regulariser",
                r"terms = self._penalty_terms\(\)\n( +)return sum.*",
                r"return self._lambda * _penalty_at(self._state, model)",
            ),
            (
                "core.regulariser",
                r"self._penalty_terms\(\)",
                "[(self._state, self._lambda)] "
                "if self._state.tasks and self._lambda else []",
            ),
            (
                "core.regulariser",
                r"(?s)states = filter.*?is_away\)",
                "displaced = compress(self._parameters, self._state.displaced())",
            ),
            ("core.regulariser", ", and the term of any protection", ""),
            (
                "core.regulariser",
                r"(?s)(    def __setstate__.*?\n)",
                r'\1        if "_saved" not in pickled:\n'
                r"            return adopt_earlier_state(self, pickled)\n",
            ),
            (
                "core.regulariser",
                "\nimport torch\n",
                "\nimport torch\nfrom earlier_pickles import adopt_earlier_state\n",
            ),
            (
                "plugins.regularisers",
                r'(?s) ``"auto"`` chooses.*?``lambdas``\.|, or ``"auto"``',
                "",
            ),
            ("plugins.regularisers", r"(?s)    :param fisher:.*?that diagonal.\n", ""),
            (
                "plugins.regularisers",
                "The same, for early stopping between iterations.",
                "Note that a step is due.",
            ),
            ("plugins.regularisers", r" +# -+ early stopping\n", ""),
            (
                "_avalanche.callback_order",
                r"(?s)(strategy.plugins = _without_conductor\(strategy\)\n).*",
                r"\1",
            ),
        ),
    ),
    "2-exemplars": Patch(
        "avalanche.training.exemplar_selection",
        "Rules for choosing exemplars, and a buffer with a budget for each class.",
        {
            "replay.selection": [
                "UniformSelectionStrategy",
                "PlaneDistanceSelectionStrategy",
                "EntropySelectionStrategy",
                "MeanOfFeaturesSelectionStrategy",
            ],
            "replay.buffer": ["PerClassBuffer"],
        },
        (
            "training",
            {
                "ParametricBuffer": ["PerClassBuffer"],
                "ClosestToCenterSelectionStrategy": [
                    "UniformSelectionStrategy",
                    "PlaneDistanceSelectionStrategy",
                    "EntropySelectionStrategy",
                    "MeanOfFeaturesSelectionStrategy",
                ],
            },
        ),
        edits=(
            (
                "replay.features",
                r"shaped_logits\(self.strategy, logits, self.labels\)",
                "logits",
            ),
        ),
    ),
    "3-metrics": Patch(
        "avalanche.evaluation.metrics.forgetting_intransigence",
        "Average accuracy, forgetting and intransigence (Chaudhry et al., 2018).",
        {"metrics.plugin": ["rwalk_metrics"]},
        ("evaluation", {"forgetting_metrics": ["rwalk_metrics"]}),
        ("References",),
        edits=(
            (
                "metrics.plugin",
                r"(?s), or\s+what :func:`reference_accuracies` returned",
                "",
            ),
        ),
    ),
}
TESTS = {
    "1-rwalk": "tests/training/test_rwalk.py",
    "2-exemplars": "tests/training/test_exemplar_selection.py",
    "3-metrics": "tests/evaluation/test_forgetting_intransigence.py",
}

# Inside Avalanche, the templates import the plugins and the metrics.
COMMON_EDITS = (
    (
        "_avalanche.strategies",
        r"Strategy: TypeAlias = .*",
        'Strategy = "SupervisedTemplate"',
    ),
    ("_avalanche.strategies", r"from avalanche.training.templates import .*\n", ""),
    (
        "_avalanche.strategies",
        r"( +)(stock = getattr)",
        r"\1from avalanche.training.templates import SupervisedTemplate\n\n\1\2",
    ),
    ("_avalanche.experiences", ": TypeAlias", ""),
)


def _read(path):
    return path.read_text("utf-8")


def _module_text(name, text, patch):
    for module, pattern, replacement in (*COMMON_EDITS, *patch.edits):
        if module == name:
            text, count = re.subn(pattern, replacement, text)
            if not count:
                raise SystemExit(f"{name} no longer has {pattern!r}: update export.py")
    text = re.sub(r'(?s)\n +Example::.*?( +""")', r"\1", text)  # they use our set-up
    for imported in re.findall(r"^from \. import (\w+)$", text, re.M):
        used = sorted(set(re.findall(rf"\b{imported}\.(\w+)", text)))
        text = re.sub(rf"\b{imported}\.(?=\w)", "", text)
        text = text.replace(
            f"from . import {imported}", f"from .{imported} import {', '.join(used)}"
        )
    if not patch.left_out:
        return text
    return (
        libcst.parse_module(text).visit(LeaveOut(patch.left_out, patch.arguments)).code
    )


def source_of(patch):
    """The text of the patch's module."""
    texts = {"earlier_pickles": _read(HERE / "earlier_pickles.py")}
    for package in "core", "_avalanche", "plugins", "replay", "metrics":
        for path in (PACKAGE / package).glob("[!_]*.py"):
            name = f"{package}.{path.stem}"
            texts[name] = _module_text(name, _read(path), patch)
    roots = [(module, name) for module, names in patch.names.items() for name in names]
    ending = f"__all__ = {[name for _, name in roots]}"
    return gather(texts, roots, patch.summary, ending)


def tests_of(patch, path):
    """The text of its tests, with the helpers that they use."""
    texts = {
        name: _read(HERE.parent / f"tests/{name}.py") for name in ("helpers", "oracle")
    }
    texts["tests"] = _read(HERE / "tests" / Path(path).name)
    roots = [("tests", name) for name in Source("tests", texts["tests"]).definitions]
    package = patch.module.rpartition(".")[0]
    homes = {name: package for names in patch.names.values() for name in names}
    ending = 'if __name__ == "__main__":\n    unittest.main()'
    return gather(texts, roots, f"Tests of {patch.module}.", ending, homes)


def write(key, checkout):
    """Make one patch's changes in ``checkout``."""
    patch = PATCHES[key]
    module = checkout / f"{patch.module.replace('.', '/')}.py"
    module.write_text(source_of(patch), "utf-8")
    (checkout / TESTS[key]).write_text(tests_of(patch, TESTS[key]), "utf-8")
    exports = module.with_name("__init__.py")
    line = f"from .{module.stem} import *\n"
    text, count = re.subn(rf"from \.{module.stem} import .*\n", line, _read(exports))
    exports.write_text(text if count else text + line, "utf-8")
    page, entries = patch.listed
    page = checkout / f"docs/{page}.rst"
    text = _read(page)
    for anchor, names in entries.items():
        listed = "".join(f"    {name}\n" for name in (anchor, *names))
        text = text.replace(f"    {anchor}\n", listed, 1)
    page.write_text(text, "utf-8")


def export(checkout, folder):
    """Write the patches against the checkout's HEAD, and return their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as clone:

        def git(*arguments):
            return subprocess.check_output(["git", "-C", clone, *map(str, arguments)])

        git("clone", "--quiet", "--shared", checkout.resolve(), ".")
        for key in PATCHES:
            write(key, Path(clone))
            git("add", "--all")
            git("commit", "--quiet", "--file", HERE / f"messages/{key}.txt")
            (folder / f"{key}.patch").write_bytes(git("format-patch", "-1", "--stdout"))
            git("reset", "--quiet", "--hard", "HEAD~")
    return [folder / f"{key}.patch" for key in PATCHES]


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cli.add_argument("checkout", type=Path)
    cli.add_argument("folder", type=Path)
    args = cli.parse_args()
    if not (args.checkout / "avalanche/training/plugins/rwalk.py").is_file():
        cli.error(f"{args.checkout} has no avalanche/training/plugins/rwalk.py")
    print(*export(args.checkout, args.folder), sep="\n")
