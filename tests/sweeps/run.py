"""Runs families of small programs against eager, and counts the outcomes.

python tests/sweeps/run.py opinfo --journal opinfo.jsonl   # every operator, in five dtypes
python tests/sweeps/run.py operators                       # those that XNNPACK takes, in depth
python tests/sweeps/run.py pairs --stock                   # those that XNNPACK may fuse
python tests/sweeps/run.py forms --int8 static             # XNNPACK's forms among their neighbours
python tests/sweeps/run.py weights                         # torchao's weight configurations
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import importlib
import itertools
import sys
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

from unclone.backends import Runner, lower
from unclone.backends.stock import lower_stock
from unclone.fx_passes.core.errors import UncloneError

# isort: split
import arm_host
import torch
from every_form import every_form
from fast_tracing import speed_up_tracing
from sweeper.cases import FAILS, NOT_EXPORTED, REFUSED, RIGHT, WRONG, Case, SideBySide, judge
from sweeper.families import forms, operators, opinfo, pairs, weights
from sweeper.forecast import may_lack_a_kernel
from sweeper.journal import Journal
from sweeper.worker import Worker

_STATUSES = (RIGHT, WRONG, FAILS, REFUSED, NOT_EXPORTED)


def _builder(options):
    def build(program):
        if options.stock:
            manager = lowered = lower_stock(program, backend=options.backend)
        else:
            with (
                every_form()
                if options.every_form or options.sweep == "forms"
                else contextlib.nullcontext()
            ):
                # Most of OpInfo's norms are in training mode.
                trains = not options.inference
                lowered = lower(program, backend=options.backend, allow_training=trains)
            manager = lowered.manager

        def runners():
            yield "x86", Runner(lowered.buffer)
            for processor in options.arm:
                yield processor, arm_host.ArmRunner(lowered.buffer, processor, "garbage")

        return manager, runners()

    return build


def _cases(options):
    if options.sweep == "opinfo":
        dtypes = [options.dtype] if options.dtype else opinfo.DTYPES
        every = opinfo.cases(dtypes, options.most or 2, options.only)
        return [c for c in every if not options.inference or opinfo.is_for_inference(c.family)]
    if options.sweep == "weights":
        return weights.cases()
    dtype = getattr(torch, options.dtype or "float32")
    if options.sweep == "operators":
        return operators.cases(dtype, options.most or 30)
    settings = {"channels_last": options.channels_last, "returns_both": options.returns_both}
    if options.sweep == "forms":
        return forms.cases(dtype, **settings)
    return pairs.cases(dtype, quantized=bool(options.int8), **settings)


def _is_due(outcome, options):
    if outcome is None or outcome.status in options.again:
        return True
    return not set(options.touching).isdisjoint(outcome.kernels)


def _batches(cases, numbers, size, is_troubled=lambda case: False):
    """A program without inputs fails in ways of its own, which company would hide.

    And `as_strided` turns several rules off for its whole program.
    """

    @functools.cache
    def company(number):
        case = cases[number]
        return is_troubled(case), not case.inputs, case.family.startswith("as_strided")

    for _, group in itertools.groupby(sorted(numbers, key=company), key=company):
        alike = list(group)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sweep", choices=("opinfo", "operators", "pairs", "forms", "weights"))
    add("--stock", action="store_true", help="lower with stock ExecuTorch instead")
    add("--every-form", action="store_true", help="use XNNPACK's forms even where they do not pay")
    add("--backend", choices=("xnnpack", "portable"), default="xnnpack")
    add("--dtype", choices=opinfo.DTYPES, help="default: float32, or all five for opinfo")
    add("--arm", choices=arm_host.PROCESSORS, action="append", default=[], help="run there too")
    add("--most", type=int, help="samples of each operator and dtype; default: 30, or 2 for opinfo")
    add("--inference", action="store_true", help="only OpInfo's operators that inference might use")
    add("--channels-last", action="store_true", help="pairs or forms on a channels-last input")
    add("--returns-both", action="store_true", help="pairs that return the value between them too")
    add("--int8", choices=("static", "dynamic"), help="quantized pairs or forms")
    add("--only", nargs="+", help="these operators, or the pairs that start with them")
    add("--share", default="1/1", help="K/N: every Nth program, to run N processes side by side")
    add("--batch", type=int, default=20, help="cases to a program")
    add("--journal", help="a file of outcomes: cases that are in it are counted and not run")
    add("--again", nargs="*", choices=_STATUSES, default=[WRONG, FAILS], help="but these are run")
    add("--touching", nargs="+", default=[], help="and so are those that called these kernels")
    return parser.parse_args()


def main() -> int:
    options = _parse()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    speed_up_tracing()
    build, journal = _builder(options), Journal(options.journal)
    cases = [case for case in _cases(options) if not options.only or case.family in options.only]
    # Once here, so that no forked process pays for ExecuTorch's lazy imports and tables.
    first = SideBySide([Case("", "", torch.relu, [torch.ones(2)])])
    build(torch.export.export(first, (torch.ones(2),)))
    importlib.import_module("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    gc.freeze()

    settings = options.int8 and {"is_dynamic": options.int8 == "dynamic", "is_per_channel": True}
    judge_batch = functools.partial(judge, build=build, quantization=settings)
    worker = Worker(cases, judge_batch, refusal=Exception if options.stock else UncloneError)
    share, shares = map(int, options.share.split("/"))
    every_batch = _batches(cases, range(len(cases)), options.batch)
    own = sorted(itertools.chain(*itertools.islice(every_batch, share - 1, None, shares)))
    due = [number for number in own if _is_due(journal.get(cases[number]), options)]
    for batch in _batches(cases, due, options.batch, may_lack_a_kernel):
        for number, outcome in sorted(worker.outcomes(batch).items()):
            journal.add(case := cases[number], outcome)
            if outcome.status != RIGHT:
                print(f"{outcome.status}: {case.family} {case.name}")
                print(f"    {outcome.symptom}", flush=True)
    worker.stop()
    # Extensions report what is still frozen at exit as leaked.
    gc.unfreeze()
    counts = Counter(journal.get(cases[number]).status for number in own)
    print(f"{counts.total()} cases:", ", ".join(f"{counts[one]} {one}" for one in _STATUSES))
    return int(bool(counts[WRONG] or counts[FAILS]))


if __name__ == "__main__":
    sys.exit(main())
