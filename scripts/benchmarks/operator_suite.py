"""Runs the operator tests in the ExecuTorch wheel through `lower`, and looks for regressions.

A case is one model that a test lowers. A regression is a case that passes on stock and not with
unclone. The status is 0 without regressions, 1 with some, 2 if the tests could not be run, and 3
if `--seconds` ran out first.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from operator_suite_journal import OURS, PASSED, STOCK, Journal, Outcome, Selection

_WORKER = Path(__file__).with_name("operator_suite_worker.py")
_CLEAN, _REGRESSED, _BROKEN, _UNFINISHED = range(4)


class SuiteError(Exception):
    pass


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("xnnpack", "portable"), default="xnnpack")
    parser.add_argument("-k", dest="keywords", default="", help="select tests, as in pytest")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth test")
    parser.add_argument("--all-stock", action="store_true", help="run stock on passing cases too")
    parser.add_argument("--results", type=Path, help="keep results in this file, and resume it")
    parser.add_argument("--retry", action="store_true", help="forget the failures in --results")
    parser.add_argument("--seconds", type=float, help="stop after about this long, imports apart")
    arguments = parser.parse_args()
    if arguments.every < 1:
        parser.error("--every must be at least 1")
    if not arguments.results and (arguments.retry or arguments.seconds is not None):
        parser.error("--retry and --seconds need --results")
    return arguments


def _open(path: Path, arguments: argparse.Namespace) -> Journal:
    try:
        journal = Journal.read(path) if path.exists() else Journal(arguments.backend)
    except (ValueError, TypeError, KeyError) as error:
        raise SuiteError(f"{path} is not a results file of this command.") from error
    if journal.backend != arguments.backend:
        raise SuiteError(f"{path} holds results for {journal.backend}. Name another file.")
    if arguments.retry:
        journal.forget_failures()
    # Left by an interrupted run, which says nothing of the case.
    journal.running = None
    return journal


def _run(path: Path, journal: Journal, selection: Selection) -> Journal:
    """Start the worker, and start it again after each case that kills it."""
    while True:
        journal.write(path)
        worker = subprocess.run(
            [sys.executable, str(_WORKER), str(path), selection.to_json()],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        journal = Journal.read(path)
        if journal.running:
            journal.finish(Outcome("crashed", _cause_of_death(worker.returncode)))
        elif worker.returncode:
            raise SuiteError(f"The tests could not be run:\n{worker.stdout[-2000:]}")
        else:
            return journal


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGALRM:
        return "timed out"
    return (signal.strsignal(-status) or "killed") if status < 0 else f"exit status {status}"


def _print_counts(label: str, outcomes: list[Outcome]) -> None:
    counts = Counter(outcome.status for outcome in outcomes).most_common()
    print(f"{label}: " + (", ".join(f"{n} {status}" for status, n in counts) or "nothing run"))


def _report(journal: Journal, all_stock: bool) -> int:
    done = [test for test in journal.selected if journal.is_done(test, all_stock)]
    cases = {
        f"{test} #{number}": sides
        for test in journal.selected
        for number, sides in enumerate(journal.cases.get(test, []))
        if OURS in sides
    }
    compared = {name: sides for name, sides in cases.items() if STOCK in sides}
    failing = {name: sides for name, sides in compared.items() if sides[OURS].status != PASSED}
    regressions = {name: s[OURS] for name, s in failing.items() if s[STOCK].status == PASSED}

    print(f"{journal.backend}: {len(done)} of {len(journal.selected)} tests, {len(cases)} cases")
    _print_counts("Tests", [journal.ended[test] for test in done])
    _print_counts("Cases with unclone", [sides[OURS] for sides in cases.values()])
    _print_counts("Stock, where unclone did not pass", [s[STOCK] for s in failing.values()])
    if all_stock:
        _print_counts("Stock, in all", [sides[STOCK] for sides in compared.values()])
    print(f"Regressions: {len(regressions)}")
    for name, outcome in regressions.items():
        print(f"  {name}: {outcome.status}: {outcome.detail}")
    if len(done) < len(journal.selected):
        print("Not finished. Run the same command again to go on.")
        return _UNFINISHED
    return _REGRESSED if regressions else _CLEAN


def main() -> int:
    arguments = _arguments()
    selection = Selection(
        arguments.keywords, arguments.every, arguments.all_stock, arguments.seconds
    )
    with contextlib.ExitStack() as stack:
        path = arguments.results
        if path is None:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "results.json")
        try:
            journal = _run(path, _open(path, arguments), selection)
        except (SuiteError, OSError) as error:
            print(error, file=sys.stderr)
            return _BROKEN
    return _report(journal, arguments.all_stock)


if __name__ == "__main__":
    sys.exit(main())
