"""The entry point of ``rwalk-bench``. Imports wait until the flags are parsed."""

from __future__ import annotations

import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TextIO

from .arguments import make_parser

if TYPE_CHECKING:
    from ..results.collection import Results


def _train(args: Namespace) -> Results:
    from .data import load_data
    from .grid import plan
    from .store import Store
    from .sweep import sweep

    with ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.filterwarnings("default", module="rwalk_avalanche")
            warnings.showwarning = _show_warning
            data = load_data(args.dataset, args.data_root)
            runs = plan(args, data)
        store, workers = Store(args.out), args.jobs
        if args.scheduler:
            from .cluster import connected

            workers = stack.enter_context(connected(args.scheduler))
        if args.search is None and args.trials is None and args.search_seeds is None:
            return sweep(runs, store, workers)
        from .grid_search import search_and_train

        return search_and_train(args, data, store, workers)


def _report(args: Namespace) -> Results:
    from ..results.collection import load_results

    results = load_results(args.folder)
    args.out = args.out or args.folder / "report"
    if results:
        results.report(args.out)
    elif not results.failures:
        results.failures.append(f"no results in {args.folder}")
    return results


def _say(text: str, stream: TextIO) -> None:
    """Characters that the stream cannot encode are spelt out."""
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "namereplace").decode(encoding), file=stream)


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    _say(f"rwalk-bench: warning: {message}", sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = make_parser().parse_args(argv)
    try:
        results = (_report if args.command == "report" else _train)(args)
        failures = results.failures
        if results:
            _say(f"{results.table()}\n\nFiles are in {args.out}", sys.stdout)
    except (ValueError, OSError) as error:
        failures = [str(error)]
    except MemoryError as error:
        failures = [f"there is not enough memory: {error}"]
    except KeyboardInterrupt:
        _say("Interrupted. The same command goes on from here.", sys.stderr)
        return 130
    for failure in failures:
        _say(f"rwalk-bench: error: {failure}", sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
