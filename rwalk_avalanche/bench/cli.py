"""The entry point of ``rwalk-bench``. Imports wait until the flags are parsed."""

from __future__ import annotations

import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

from .arguments import make_parser

if TYPE_CHECKING:
    from ..results.collection import Results


def _train(args: Namespace) -> Results:
    from ..results.columns import check_columns
    from .engine.store import Store
    from .engine.table import DEFAULT_TRIALS, run_table
    from .engine.workers import Cluster, workers_for
    from .grid import rows_of
    from .paper.data import load_data

    with warnings.catch_warnings():
        warnings.filterwarnings("default", module="rwalk_avalanche")
        warnings.showwarning = _show_warning
        rows = rows_of(args, load_data(args.dataset, args.data_root))
    check_columns(args.columns, [run.config for row in rows for run in row.final({})])
    store, trials = Store(args.out), args.trials or DEFAULT_TRIALS
    if not args.scheduler:
        return run_table(rows, store, workers_for(args.jobs), trials=trials)
    try:
        from distributed import Client
    except ImportError:
        raise ValueError(
            "--scheduler needs Dask: pip install 'dask[distributed]'"
        ) from None
    with Client(args.scheduler, set_as_default=False) as client:
        return run_table(rows, store, Cluster(client), trials=trials)


def _report(args: Namespace) -> Results:
    from ..results.collection import load_results

    results = load_results(args.folder)
    args.out = args.out or args.folder / "report"
    if results:
        results.report(args.out, args.columns)
    elif not results.failures:
        results.failures.append(f"no results in {args.folder}")
    return results


def _say(text: str, stream: TextIO) -> None:
    """Print the text, and spell out characters that the stream cannot encode."""
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "namereplace").decode(encoding), file=stream)


def _show_warning(message: object, *details: object, **more: object) -> None:
    _say(f"rwalk-bench: warning: {message}", sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = make_parser().parse_args(argv)
    try:
        results = (_report if args.command == "report" else _train)(args)
        failures = results.failures
        if results:
            _say(
                f"{results.table(args.columns)}\n\nFiles are in {args.out}", sys.stdout
            )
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
