"""Runs the operator tests for `operator_suite.py`, in a process that a test may kill."""

from __future__ import annotations

import copy
import gc
import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

from operator_suite_flows import flows_for

# isort: split
import pytest
import torch
from executorch.backends.test.suite import operators
from executorch.backends.test.suite.runner import run_test
from operator_suite_journal import PASSED, STOCK, Journal, Outcome, Running, Selection, next_side

_CASE_TIMEOUT_SECONDS = 300


def _seed(number: int) -> None:
    """A case gets the same weights and inputs on both sides, and after a restart."""
    random.seed(number)
    torch.manual_seed(number)


def _one_line(error: object) -> str:
    return " ".join(str(error or "").split())[:300]


class SuitePlugin:
    """Stands in for the suite's `conftest.py`, which knows only ExecuTorch's own flows."""

    def __init__(self, path: Path, selection: Selection) -> None:
        self._path = path
        self._selection = selection
        self._journal = Journal.read(path)
        self._flows = flows_for(self._journal.backend)
        # The tests read this from their runner, and only hand it back.
        self._flow = self._flows[STOCK]
        self._start = time.monotonic()
        self._test = ""
        self._next_case = 0
        self._ending = Outcome("ran")

    @pytest.fixture
    def test_runner(self) -> SuitePlugin:
        return self

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        session.items[:] = session.items[:: self._selection.every]
        self._journal.selected = [item.nodeid for item in session.items]
        self._journal.write(self._path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        """True passes over the test."""
        seconds = self._selection.seconds
        # At least one test runs, so that every call makes progress.
        late = bool(self._test) and seconds is not None and time.monotonic() > self._start + seconds
        return (
            True if late or self._journal.is_done(item.nodeid, self._selection.all_stock) else None
        )

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test, self._next_case, self._ending = nodeid, 0, Outcome("ran")
        self._announce(Running(nodeid))
        _seed(0)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            status = "skipped" if report.skipped else "broken"
            self._ending = Outcome(status, _one_line(report.longreprtext))

    def pytest_runtest_logfinish(self) -> None:
        self._journal.running = Running(self._test)
        self._journal.finish(self._ending)
        self._journal.write(self._path)
        signal.alarm(0)

    def lower_and_run_model(self, model: torch.nn.Module, inputs: Any, **options: Any) -> None:
        """Never raises: a case that fails on both sides would hide those after it."""
        number = self._next_case
        self._next_case += 1
        cases = self._journal.cases.setdefault(self._test, [])
        if number == len(cases):
            cases.append({})
        while side := next_side(cases[number], self._selection.all_stock):
            self._announce(Running(self._test, number, side))
            self._journal.finish(self._run_case(side, number, model, inputs, options))
        self._announce(Running(self._test))
        _seed(self._next_case)

    def _announce(self, running: Running) -> None:
        self._journal.running = running
        self._journal.write(self._path)
        # Unhandled, so that it also ends a hang inside a kernel.
        signal.alarm(_CASE_TIMEOUT_SECONDS)

    def _run_case(
        self, side: str, number: int, model: torch.nn.Module, inputs: Any, options: dict[str, Any]
    ) -> Outcome:
        _seed(number)
        model, inputs = copy.deepcopy((model, inputs))
        flow, name = self._flows[side], self._test
        summary = run_test(model, inputs, flow, name, name, number, None, **options)
        if summary.result.is_success():
            return Outcome(PASSED)
        if summary.result.is_non_backend_failure():
            return Outcome("skipped", _one_line(summary.error))
        return Outcome("failed", f"{summary.result.to_detail_str()}: {_one_line(summary.error)}")


def main() -> int:
    path, selection = Path(sys.argv[1]), Selection(**json.loads(sys.argv[2]))
    folder = str(Path(operators.__file__).parent)
    # No configuration, plugin or cache from around the installed package, and none left there.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    isolation = ["--noconftest", "-c", os.devnull, "--rootdir", folder, "-p", "no:cacheprovider"]
    options = ["-q", "--import-mode=importlib", "--assert=plain", "--disable-warnings"]
    # Captured logs switch torch's tracing on, and collecting garbage takes much of a lowering.
    options += ["-p", "no:logging"]
    gc.freeze()
    gc.set_threshold(100_000)
    status = pytest.main(
        [folder, "-k", selection.keywords, *isolation, *options], [SuitePlugin(path, selection)]
    )
    # Otherwise native modules report the frozen objects as leaks at exit.
    gc.unfreeze()
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        print(f"No test matches {selection.keywords!r}.")
    return 0 if status == pytest.ExitCode.TESTS_FAILED else status


if __name__ == "__main__":
    sys.exit(main())
