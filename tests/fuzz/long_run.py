"""Runs many generated programs against eager, and writes a script for each one that fails.

python tests/fuzz/long_run.py --count 2000 --seed 1 --host cortex-a53 --out failures
"""

from __future__ import annotations

import argparse
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import zlib
from collections import Counter
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

import arm_host
from fast_tracing import speed_up_tracing
from fuzzer.features import FEATURES, FORM_FEATURES, features, is_basic
from fuzzer.generator import generate, with_tiling
from fuzzer.hosts import NATIVE
from fuzzer.oracle import lower_with
from fuzzer.outcome import FAILURES, Outcome, judge, reduce
from fuzzer.program import Program
from fuzzer.recipes import THEME_STEPS

# isort: split
import torch

_TIMEOUT_SECONDS = 180
# torch and ExecuTorch keep something of every program that they trace.
_PROGRAMS_PER_WORKER = 250
_BASIC = "only copies, views, updates, plain layers and control flow"


def _serve(connection: Connection, log: str) -> None:
    with open(log, "a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    # After a fork torch makes its pool anew, and aborts if the threads of autograd race for that.
    torch.set_num_threads(1)
    while True:
        connection.send(judge(connection.recv()))


class Worker:
    """Judges programs in a process of its own, which the runtime may abort."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._process = None

    def judge(self, program: Program) -> Outcome:
        if self._process is None:
            self._start()
        self._log.write_text("")
        self._connection.send(program)
        self._left -= 1
        try:
            if self._connection.poll(_TIMEOUT_SECONDS):
                outcome = self._connection.recv()
            else:
                outcome = Outcome("crashed", f"Hang: no result in {_TIMEOUT_SECONDS} s")
        except (EOFError, ConnectionError):
            self._process.join()
            outcome = Outcome("crashed", f"Crash: exit code {self._process.exitcode}")
        # A failure may have damaged the heap, and must not be blamed on a later program.
        if outcome.status in ("wrong", "crashed") or not self._left:
            self.stop()
        return self._with_runtime_message(outcome)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _start(self) -> None:
        # Forking saves importing torch again. This process has started no thread pool.
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, str(self._log)), daemon=True)
        self._process.start()
        theirs.close()
        self._left = _PROGRAMS_PER_WORKER

    def _with_runtime_message(self, outcome: Outcome) -> Outcome:
        """The runtime raises only an error code, and logs the reason."""
        lines = self._log.read_text(errors="replace").splitlines()
        reasons = [line for line in lines if ".cpp:" in line or ".h:" in line]
        reasons = [line for line in reasons if "cpuinfo" not in line]
        if outcome.status != "crashed" or not reasons:
            return outcome
        return Outcome("crashed", f"{reasons[0].strip()[:200]} ({outcome.symptom})")


def _reduced(program: Program, outcome: Outcome, worker: Worker) -> tuple[Program, Outcome]:
    program = reduce(program, lambda smaller: worker.judge(smaller).kind == outcome.kind)
    return program, worker.judge(program)


def _run(options: argparse.Namespace, worker: Worker, rows: list[dict]) -> None:
    """Adds a row for each program. Those that `rows` already has are not run again."""
    run = f"{options.seed} {options.host} {options.theme} {options.fit}"
    earlier = {row["number"]: row for row in rows if row["run"] == run}
    seen, counted = set(), 0
    for number in itertools.count(options.start):
        if counted == options.count:
            break
        if number in earlier:
            seen.add(earlier[number]["digest"])
            counted += earlier[number]["status"] != "discarded"
            continue
        rng = random.Random(f"{options.seed}:{number}")
        program = replace(generate(rng, options.theme), host=options.host)
        if options.fit:
            program = with_tiling(program, rng)
        if (digest := zlib.crc32(program.source().encode())) in seen:
            continue
        seen.add(digest)
        outcome, found = worker.judge(program), features(program)
        row = {"run": run, "number": number, "digest": digest, "status": outcome.status}
        row |= {"kind": outcome.kind, "reached": sorted(outcome.reached)}
        rows.append(row | {"features": [*found, *[_BASIC] * is_basic(found)]})
        if options.journal:
            with options.journal.open("a") as journal:
                print(json.dumps(rows[-1]), file=journal)
        if outcome.status == "discarded":
            continue
        counted += 1
        if outcome.status in FAILURES:
            if options.reduce:
                program, outcome = _reduced(program, outcome, worker)
            options.out.mkdir(parents=True, exist_ok=True)
            path = options.out / f"fuzz_{options.seed}_{number}.py"
            path.write_text(program.script(outcome.symptom))
            print(f"{path}: {outcome.status}: {outcome.symptom}", flush=True)
        if counted % 100 == 0:
            print(f"{counted} of {options.count}", flush=True)


def _summarize(rows: list[dict]) -> None:
    for status, label in {"discarded": "Discarded and not counted", **FAILURES}.items():
        kinds = Counter(row["kind"] for row in rows if row["status"] == status)
        print(f"{label}: {kinds.total()}")
        for kind, count in kinds.most_common():
            print(f"  {count:4} {kind}")
    counted = [row for row in rows if row["status"] != "discarded"]
    print(f"Programs: {len(counted)}")
    covered = Counter(feature for row in counted for feature in row["features"])
    for feature in (_BASIC, *FEATURES, *FORM_FEATURES):
        print(f"  {covered[feature]:4} {feature}")
    print("What the lowering did to those that passed:")
    for name, count in sorted(Counter(name for row in rows for name in row["reached"]).items()):
        print(f"  {count:4} {name}")


def _warm_up() -> None:
    """Much is imported only on first use, which every new worker would otherwise repeat."""
    # Nothing is run, so the runtime starts no threads that a fork would lose.
    exported = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
    lower_with(exported, backend="xnnpack")
    importlib.import_module("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, required=True, help="how many distinct programs")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument(
        "--host", choices=[NATIVE, *arm_host.PROCESSORS], default=NATIVE, help="Arm is emulated"
    )
    parser.add_argument("--out", type=Path, default=Path("fuzz_failures"), help="for the scripts")
    parser.add_argument("--start", type=int, default=0, help="the first program's number")
    parser.add_argument("--theme", choices=THEME_STEPS, help="only programs of this kind")
    parser.add_argument(
        "--journal", type=Path, help="go on from this file, and sum up all its runs"
    )
    parser.add_argument("--fit", action="store_true", help="tile each program at random")
    parser.add_argument("--reduce", action="store_true", help="cut each failing program down")
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be at least 1")
    if options.host != NATIVE and (reason := arm_host.why_unavailable()):
        parser.error(reason)
    os.environ.setdefault("UNCLONE_VERIFY_ORIGINS", "1")
    torch.set_num_threads(1)
    speed_up_tracing()
    _warm_up()
    # Otherwise every collection in a worker walks all that torch has imported.
    gc.freeze()
    lines = options.journal.read_text() if options.journal and options.journal.exists() else ""
    rows = list(map(json.loads, lines.splitlines()))
    with tempfile.TemporaryDirectory() as directory:
        worker = Worker(Path(directory, "worker.log"))
        try:
            _run(options, worker, rows)
        finally:
            worker.stop()
    # Extensions report what is still frozen at exit as leaked.
    gc.unfreeze()
    _summarize(rows)
    return int(any(row["status"] in FAILURES for row in rows))


if __name__ == "__main__":
    sys.exit(main())
