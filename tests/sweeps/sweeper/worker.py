"""Judges batches of cases in a forked process, since the runtime may abort."""

import multiprocessing
import os
import sys
import tempfile
from typing import NamedTuple

from sweeper.cases import FAILS, NOT_EXPORTED, REFUSED, Outcome, blamed
from unclone.backends.lowering import trial
from unclone.fx_passes.core.errors import UncloneError

_TIMEOUT_SECONDS = 1800
_REFUSED_IN_A_TRIAL = "The runtime cannot run"
# Tracing leaks, and a new process costs little.
_BATCHES_TO_A_PROCESS = 150


class _Failure(NamedTuple):
    """Of a whole program."""

    outcome: Outcome
    blamed: set


def _forked_trial(job):
    """`lower` starts a new Python for a trial, whose imports take longer than twenty lowerings."""
    with tempfile.TemporaryFile() as log:
        if not (child := os.fork()):
            os.dup2(log.fileno(), sys.stderr.fileno())
            try:
                trial.call_each_method(job)
                os._exit(0)
            except BaseException as error:
                print(error, file=sys.stderr, flush=True)
                os._exit(1)
        _, status = os.waitpid(child, 0)
        log.seek(0)
        return log.read().decode(errors="replace") if status else None


class Worker:
    """One process serves batch after batch, with torch's caches warm, until it crashes."""

    def __init__(self, cases, judge, refusal=UncloneError):
        self._cases, self._judge, self._refusal = cases, judge, refusal
        self._process = None

    def outcomes(self, numbers):
        """The outcome for each of these places in `cases`.

        A program that fails as a whole loses the cases that the error names, or else is halved.
        """
        if not numbers:
            return {}
        found = self._ask(numbers)
        if not isinstance(found, _Failure):
            return dict(zip(numbers, found, strict=True))
        blamed = numbers if len(numbers) == 1 else [numbers[place] for place in found.blamed]
        if blamed:
            verdicts = dict.fromkeys(blamed, found.outcome)
            # Another case may have brought on the trial, without which this one's file would fail.
            if len(numbers) > 1 and _REFUSED_IN_A_TRIAL in found.outcome.symptom:
                verdicts = {number: self.outcomes([number])[number] for number in blamed}
            rest = [number for number in numbers if number not in blamed]
            # Their kin are likely to fail too, and the others should not be lowered again for each.
            families = {self._cases[number].family for number in blamed}
            kin = [number for number in rest if self._cases[number].family in families]
            others = [number for number in rest if number not in kin]
            return verdicts | self.outcomes(kin) | self.outcomes(others)
        half = len(numbers) // 2
        return self.outcomes(numbers[:half]) | self.outcomes(numbers[half:])

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._log.close()
        self._process = None

    def _start(self):
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        self._log, self._served = tempfile.TemporaryFile(), 0  # noqa: SIM115
        self._process = context.Process(target=self._serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def _ask(self, numbers):
        if not self._process or self._served == _BATCHES_TO_A_PROCESS:
            self.stop()
            self._start()
        self._served += 1
        self._connection.send(numbers)
        stage = message = NOT_EXPORTED
        try:
            while isinstance(message, str):
                stage = message
                if not self._connection.poll(_TIMEOUT_SECONDS):
                    raise EOFError
                message = self._connection.recv()
        except EOFError:
            symptom = f"it crashes or hangs: {self._logged()}"
            self.stop()
            return _Failure(Outcome(stage if stage == NOT_EXPORTED else FAILS, symptom), set())
        return message

    def _logged(self):
        self._log.seek(0)
        return " ".join(self._log.read().decode(errors="replace").split())[-400:]

    def _serve(self, connection):
        os.dup2(self._log.fileno(), sys.stderr.fileno())
        os.dup2(self._log.fileno(), sys.stdout.fileno())
        trial.log_of_failure = _forked_trial
        stages = []

        def enter(stage):
            stages.append(stage)
            connection.send(stage)
            self._log.seek(0)
            self._log.truncate()

        while True:
            cases = [self._cases[number] for number in connection.recv()]
            try:
                connection.send(self._judge(cases, enter=enter))
            except Exception as error:
                is_bare = stages[-1] == REFUSED and not isinstance(error, self._refusal)
                status = FAILS if is_bare else stages[-1]
                symptom = " ".join(f"{type(error).__name__}: {error}".split())[:400]
                if status == FAILS:
                    symptom += f" {self._logged()}"
                connection.send(_Failure(Outcome(status, symptom), blamed(error)))
