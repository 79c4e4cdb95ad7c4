"""Put the proposals into a checkout of Avalanche: python upstream/apply.py CHECKOUT"""

import argparse
import shutil
from pathlib import Path

# For each proposal: its module's place, that of its tests, and whether to export it.
PROPOSALS = {
    "rwalk": ("avalanche/training/plugins/rwalk.py", "tests/training", False),
    "selection": ("avalanche/training/exemplar_selection.py", "tests/training", False),
    "measures": (
        "avalanche/evaluation/metrics/intransigence.py",
        "tests/evaluation",
        True,
    ),
}


def apply(name, checkout):
    module, tests, is_exported = PROPOSALS[name]
    source, module = Path(__file__).parent / name, checkout / module
    shutil.copy(source / module.name, module)
    shutil.copy(
        source / f"test_{module.name}", checkout / tests / f"test_{module.name}"
    )
    package, export = module.with_name("__init__.py"), f"from .{module.stem} import *\n"
    if is_exported and export not in (text := package.read_text("utf-8")):
        package.write_text(text + export, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", nargs="+", choices=PROPOSALS, default=list(PROPOSALS))
    args = parser.parse_args()
    if not (args.checkout / "avalanche/training").is_dir():
        parser.error(f"{args.checkout} is not a checkout of Avalanche")
    for name in args.only:
        apply(name, args.checkout)
