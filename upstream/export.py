"""Write this package into a checkout of Avalanche, as its new RWalk.

    python upstream/export.py PATH/TO/avalanche-checkout

It replaces avalanche/training/plugins/rwalk.py, and adds modules, exports, tests and an
example. Running it again changes nothing. It needs Black, and sends nothing anywhere.
"""

import argparse
import ast
import re
from pathlib import Path

import black

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "rwalk_avalanche"

# For each module of Avalanche, the names that it gains, by the module that has them.
EXPORTS = {
    "avalanche.training.plugins.rwalk": {
        "plugins.regularisers": [
            "RWalkPlugin",
            "EWCPlusPlusPlugin",
            "PathIntegralPlugin",
        ],
    },
    "avalanche.training.plugins": {
        "plugins.regularisers": ["EWCPlusPlusPlugin", "PathIntegralPlugin"],
        "replay.exemplar_replay": ["ExemplarReplayPlugin"],
        "plugins.loss_mask": ["LossMaskPlugin"],
    },
    "avalanche.training": {
        "replay.selection": [
            "UniformSelectionStrategy",
            "PlaneDistanceSelectionStrategy",
            "EntropySelectionStrategy",
            "MeanOfFeaturesSelectionStrategy",
        ],
        "replay.buffer": ["PerClassBuffer"],
        "metrics.reference": ["reference_accuracies"],
    },
    "avalanche.evaluation.metrics": {"metrics.plugin": ["rwalk_metrics"]},
}
HOME = {
    name: target.replace(".rwalk", "")
    for target, modules in EXPORTS.items()
    for names in modules.values()
    for name in names
}
COPIES = {
    "upstream/test_rwalk.py": "tests/training/test_rwalk.py",
    "tests/helpers.py": "tests/training/rwalk_helpers.py",
    "tests/oracle.py": "tests/training/rwalk_oracle.py",
    "docs/examples/split_mnist.py": "examples/rwalk_mnist.py",
}


def needed_modules():
    """The exported modules, and all that they import from the package."""
    todo, found = [m for modules in EXPORTS.values() for m in modules], {}
    while todo:
        module = todo.pop()
        if module not in found:
            path = SOURCE / f"{module.replace('.', '/')}.py"
            found[module] = path.read_text("utf-8")
            for node in ast.walk(ast.parse(found[module])):
                if isinstance(node, ast.ImportFrom) and node.level:
                    package = module.split(".")[: -node.level]
                    names = (
                        [node.module] if node.module else [a.name for a in node.names]
                    )
                    todo += [".".join([*package, name]) for name in names]
    return found


def with_upstream_imports(text):
    def rewrite(match):
        homes = {}
        for name in re.findall(r"\w+", match[1]):
            homes.setdefault(HOME[name], []).append(name)
        return "\n".join(f"from {m} import {', '.join(n)}" for m, n in homes.items())

    text = re.sub(r"from rwalk_avalanche import (\([^)]*\)|.*)", rewrite, text)
    return re.sub(
        r"from (helpers|oracle) import", r"from tests.training.rwalk_\1 import", text
    )


def formatted(text):
    return black.format_str(text, mode=black.Mode({black.TargetVersion.PY38}))


def imports(target):
    return [
        formatted(f"from avalanche._rwalk.{module} import {', '.join(names)}")
        for module, names in EXPORTS[target].items()
    ]


def export(checkout):
    """Return the paths that were written."""
    plugin, *packages = EXPORTS
    names = [name for names in EXPORTS[plugin].values() for name in names]
    files = {}
    for module, text in needed_modules().items():
        path = f"avalanche/_rwalk/{module.replace('.', '/')}.py"
        files[path] = text
        files[f"{path.rpartition('/')[0]}/__init__.py"] = ""
    files["avalanche/_rwalk/__init__.py"] = '"""The parts of Riemannian Walk."""'
    files[plugin.replace(".", "/") + ".py"] = "".join(
        [
            '"""Riemannian Walk and its relatives."""\n',
            *imports(plugin),
            f"__all__ = {names}",
        ]
    )
    for source, target in COPIES.items():
        files[target] = with_upstream_imports((ROOT / source).read_text("utf-8"))
    files = {path: formatted(text) for path, text in files.items()}
    for package in packages:
        path = package.replace(".", "/") + "/__init__.py"
        text = (checkout / path).read_text("utf-8")
        files[path] = text + "".join(
            line for line in imports(package) if line not in text
        )
    for path, text in files.items():
        (checkout / path).parent.mkdir(parents=True, exist_ok=True)
        (checkout / path).write_text(text, "utf-8")
    return sorted(files)


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cli.add_argument("checkout", type=Path)
    checkout = cli.parse_args().checkout
    if not (checkout / "avalanche/training/plugins/rwalk.py").is_file():
        cli.error(f"{checkout} has no avalanche/training/plugins/rwalk.py")
    print("\n".join(export(checkout)))
