"""What the user sees: results on stdout, progress and problems on stderr, and no library noise."""

from __future__ import annotations

import faulthandler
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from rich.console import Console
from rich.table import Table

from unclone.fx_passes.core.errors import UncloneError, UncloneWarning, runtime_messages
from unclone.scripts.wording import cause, printable

_CLEAR_LINE = "\r\x1b[K"


class Terminal:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._progress: IO[str] | None = None
        self._runtime_log: list[str] = []

    def show(self, *results: str | Table) -> None:
        for result in results:
            if isinstance(result, str):
                _write(result, sys.stdout)
            else:
                # Do not wrap lines that go to a pipe or a file.
                width = None if sys.stdout.isatty() else 1000
                console = Console(width=width, markup=False, emoji=False, highlight=False)
                with console.capture() as captured:
                    console.print(result)
                lines = (line.rstrip() for line in captured.get().splitlines())
                sys.stdout.write(_encodable("\n".join(lines) + "\n", sys.stdout))

    def say(self, message: str) -> None:
        _write(message, sys.stderr)

    def fail(self, error: Exception) -> None:
        if self._verbose:
            traceback.print_exception(error)
        if not isinstance(error, UncloneError):
            self.say(f"unclone: error: {cause(error)}\nRun again with --verbose to see where.")
            return
        self.say(f"unclone: error: {error}")
        # The bindings raise only an error number; the reason is in the runtime's log.
        if "error 0x" in str(error) or "error: 0x" in str(error):
            for line in self._runtime_log[:2]:
                self.say(f"  runtime: {line}")

    def step(self, name: str) -> None:
        """Name the current step: on a terminal in a progress line, with --verbose in the log."""
        if self._verbose:
            self.say(f"unclone: {name}")
        elif self._progress:
            room = (os.get_terminal_size(self._progress.fileno()).columns or 80) - 4
            line = _encodable(" ".join(printable(name).split()), self._progress)[:room]
            self._progress.write(f"{_CLEAR_LINE}{line[:1].upper()}{line[1:]}...")
            self._progress.flush()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hide what libraries and the model print, in Python or C++; keep our own warnings."""
        caught: list[warnings.WarningMessage] = []
        try:
            with ExitStack() as stack:
                if not self._verbose:
                    caught = stack.enter_context(warnings.catch_warnings(record=True))
                    warnings.simplefilter("always", UncloneWarning)
                    self._divert_output(stack)
                yield
        finally:
            for warning in caught:
                if issubclass(warning.category, UncloneWarning):
                    self.say(f"unclone: warning: {warning.message}")

    def _divert_output(self, stack: ExitStack) -> None:
        log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        stack.callback(self._read_log, log)
        screen = stack.enter_context(open(os.dup(2), "w"))  # noqa: SIM115
        if screen.isatty() and os.environ.get("TERM") != "dumb":
            self._progress = screen
            stack.callback(self._end_progress, screen)
        if not faulthandler.is_enabled():
            # A crash in native code would otherwise end the command without a word.
            faulthandler.enable(screen, all_threads=False)
            stack.callback(faulthandler.disable)
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            stack.callback(stream.flush)
            os.dup2(log.fileno(), descriptor)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)

    def _end_progress(self, screen: IO[str]) -> None:
        screen.write(_CLEAR_LINE)
        self._progress = None

    def _read_log(self, log: IO[bytes]) -> None:
        log.seek(0)
        self._runtime_log = runtime_messages(log.read().decode(errors="replace"))


def _encodable(text: str, stream: Any) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _write(text: str, stream: Any) -> None:
    print(_encodable(printable(text), stream), file=stream)
