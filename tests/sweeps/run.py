"""Runs OpInfo's samples, or pairs of fusable operators, against eager, and counts the outcomes.

python tests/sweeps/run.py operators
python tests/sweeps/run.py pairs --stock
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import importlib
import itertools
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

from unclone.backends import Runner, lower
from unclone.backends.stock import lower_stock

# isort: split
import arm_host
import sweep_cases
import sweep_operators
import sweep_pairs
import torch
from fast_tracing import speed_up_tracing
from fuzz_every_form import every_form
from sweep_cases import FAILS, NOT_EXPORTED, REFUSED, RIGHT, WRONG, Case

_TIMEOUT_SECONDS = 300


def _builder(options):
    def build(program):
        if options.stock:
            buffer = lower_stock(program, backend=options.backend).buffer
        else:
            with every_form() if options.every_form else contextlib.nullcontext():
                buffer = lower(program, backend=options.backend).buffer

        def runners():
            yield "x86", Runner(buffer)
            for processor in options.arm:
                yield processor, arm_host.ArmRunner(buffer, processor, "garbage")

        return runners()

    return build


def _serve(connection, cases, judge, log):
    os.dup2(log.fileno(), sys.stderr.fileno())
    os.dup2(log.fileno(), sys.stdout.fileno())
    try:
        connection.send(judge(cases, enter=connection.send))
    except Exception as error:
        connection.send(RuntimeError(" ".join(f"{type(error).__name__}: {error}".split())[:300]))


def _in_a_process(cases, judge):
    """The outcomes, or one outcome for the whole program. The runtime may abort."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryFile() as log:
        process = context.Process(target=_serve, args=(theirs, cases, judge, log))
        process.start()
        theirs.close()
        stage = message = NOT_EXPORTED
        try:
            while isinstance(message, str):
                stage = message
                message = ours.recv() if ours.poll(_TIMEOUT_SECONDS) else RuntimeError("it hangs")
        except EOFError:
            log.seek(0)
            message = RuntimeError(f"it crashes: {log.read().decode(errors='replace')[-200:]!r}")
    process.kill()
    process.join()
    return message if isinstance(message, list) else (stage, str(message))


def _outcomes(cases, judge):
    """A program that fails as a whole is halved until the cases at fault stand alone."""
    found = _in_a_process(cases, judge)
    if isinstance(found, list):
        return found
    if len(cases) == 1:
        return [found]
    half = len(cases) // 2
    return _outcomes(cases[:half], judge) + _outcomes(cases[half:], judge)


def _batches(cases, size):
    # A program without inputs fails in ways of its own, which company would hide.
    for _, group in itertools.groupby(
        sorted(cases, key=lambda case: not case.inputs), key=lambda case: not case.inputs
    ):
        listed = list(group)
        yield from (listed[start : start + size] for start in range(0, len(listed), size))


def _parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("sweep", choices=("operators", "pairs"))
    add("--stock", action="store_true", help="lower with stock ExecuTorch instead")
    add("--every-form", action="store_true", help="use XNNPACK's forms even where they do not pay")
    add("--backend", choices=("xnnpack", "portable"), default="xnnpack")
    add("--dtype", choices=("float32", "float16"), default="float32")
    add("--arm", choices=arm_host.PROCESSORS, action="append", default=[], help="run there too")
    add("--most", type=int, default=30, help="samples of each operator")
    add("--channels-last", action="store_true", help="pairs on a channels-last input")
    add("--returns-both", action="store_true", help="pairs that return the value between them too")
    add("--int8", choices=("static", "dynamic"), help="quantized pairs")
    add("--only", nargs="+", help="these operators, or the pairs that start with them")
    add("--share", default="1/1", help="K/N: every Nth program, to run N processes side by side")
    add("--batch", type=int, default=16, help="cases to a program")
    return parser.parse_args()


def main() -> int:
    options = _parse()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    speed_up_tracing()
    dtype, build = getattr(torch, options.dtype), _builder(options)
    if options.sweep == "operators":
        cases = sweep_operators.cases(dtype, options.most)
    else:
        cases = sweep_pairs.cases(
            dtype,
            channels_last=options.channels_last,
            returns_both=options.returns_both,
            quantized=bool(options.int8),
        )
    cases = [case for case in cases if not options.only or case.family in options.only]
    # Once here, so that no forked process pays for ExecuTorch's lazy imports and tables.
    first = sweep_cases.SideBySide([Case("", "", torch.relu, [torch.ones(2)])])
    build(torch.export.export(first, (torch.ones(2),)))
    importlib.import_module("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    gc.freeze()

    settings = options.int8 and {"is_dynamic": options.int8 == "dynamic", "is_per_channel": True}
    judge = functools.partial(sweep_cases.judge, build=build, quantization=settings)
    share, shares = map(int, options.share.split("/"))
    counts: Counter[str] = Counter()
    for batch in itertools.islice(_batches(cases, options.batch), share - 1, None, shares):
        for case, (status, symptom) in zip(batch, _outcomes(batch, judge), strict=True):
            counts[status] += 1
            if status != RIGHT:
                print(f"{status}: {case.family} {case.name}\n    {symptom}", flush=True)
    # Extensions report what is still frozen at exit as leaked.
    gc.unfreeze()
    order = (RIGHT, WRONG, FAILS, REFUSED, NOT_EXPORTED)
    print(f"{counts.total()} cases:", ", ".join(f"{counts[status]} {status}" for status in order))
    return int(bool(counts[WRONG] or counts[FAILS]))


if __name__ == "__main__":
    sys.exit(main())
