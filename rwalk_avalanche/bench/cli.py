"""The entry point of ``rwalk-bench``. Imports wait until the flags are parsed."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from typing import Any, Sequence

from .arguments import make_parser


def _train(args: Namespace) -> tuple[list[Any], list[str]]:
    from .data import load_data
    from .grid import plan
    from .store import Store
    from .sweep import sweep

    data = load_data(args.dataset, args.data_root)
    rows = plan(args, data)
    args.out.mkdir(parents=True, exist_ok=True)
    if not os.access(args.out, os.W_OK):
        raise ValueError(f"cannot write to {args.out}")
    return sweep(rows, data, Store(args.out), args.jobs, args.intransigence != "all")


def _report(args: Namespace) -> tuple[list[Any], list[str]]:
    from .report import read_folder, write_report

    results, problems = read_folder(args.folder)
    args.out = args.out or args.folder / "report"
    if results:
        write_report(results, args.out)
    return results, problems or ([] if results else [f"no results in {args.folder}"])


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = make_parser().parse_args(argv)
    try:
        results, problems = (_report if args.command == "report" else _train)(args)
    except (ValueError, OSError) as error:
        results, problems = [], [str(error)]
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    if results:
        from .tables import as_text, sections

        print(f"{as_text(sections(results))}\n\nFiles are in {args.out}")
    for problem in problems:
        print(f"rwalk-bench: error: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
