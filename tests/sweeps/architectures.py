"""Runs `unclone lower hf:` on a tiny model of each of transformers' architectures, and counts.

python tests/sweeps/architectures.py --journal architectures.jsonl
python tests/sweeps/architectures.py --wrappers --every-task   # without exporting, so in minutes
python tests/sweeps/architectures.py --only mamba2 gpt_neo --qlinear 8w
"""

from __future__ import annotations

import argparse
import gc
import json
import multiprocessing
import os
import random
import resource
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
# A few default configurations name a backbone on the hub.
os.environ["HF_HUB_OFFLINE"] = "1"

import executorch.runtime  # noqa: F401  (must load before any kernel library)

# isort: split
import hub_cases
import torch
import transformers
from fast_tracing import speed_up_tracing
from hub_cases import FAILS, GENERATION, RIGHT, STATUSES, WRONG, HubCase

from unclone.backends import lower
from unclone.backends.quantization.settings import QEMBEDDINGS, QLINEARS
from unclone.scripts.huggingface.options import TASKS

_MOST_CPU_SECONDS, _MOST_BYTES = 300, 4 << 30


def _serve(connection, case, lowers):
    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_CPU_SECONDS,) * 2)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES,) * 2)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        status, symptom = hub_cases.judge(case, lowers)
    except Exception as error:
        status, symptom = FAILS, f"{type(error).__name__}: {error}"
    connection.send((status, " ".join(symptom.split())[:500], round(time.process_time(), 1)))


def _in_a_process(case, lowers):
    """The status, the symptom and the CPU seconds. The runtime may abort."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, case, lowers))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return FAILS, "it crashes, or takes too long", 0
    finally:
        process.kill()
        process.join()


def _warm_up(lowers):
    """Once here, so that no forked process pays for the libraries' lazy imports and tables."""
    hub_cases.judge(HubCase("llama", GENERATION), lowers=False)
    if lowers:
        layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
        shapes = ({1: torch.export.Dim("tokens", max=9)},)
        lower(torch.export.export(layer, (torch.ones(1, 3, 8),), dynamic_shapes=shapes))
    gc.freeze()


def _parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--wrappers", action="store_true", help="judge the modules that would be exported")
    add("--every-task", action="store_true", help="every head of an architecture, and not one")
    add("--task", nargs="+", choices=TASKS, metavar="TASK", help="only these tasks")
    add("--only", nargs="+", metavar="MODEL_TYPE", help="only these architectures, in this order")
    add("--qlinear", choices=QLINEARS)
    add("--qembedding", choices=QEMBEDDINGS)
    add("--backend", choices=("xnnpack", "portable"), default="xnnpack")
    add("--slots", type=int, default=128, help="a language model's cache length")
    add("--share", default="1/1", help="K/N: every Nth case, to run N processes side by side")
    add("--journal", type=Path, help="a file of outcomes: cases in it are counted and not run")
    add("--again", nargs="*", choices=STATUSES, default=[WRONG, FAILS], help="but these are run")
    options = parser.parse_args()
    if options.wrappers and (options.qlinear or options.qembedding):
        parser.error("--wrappers stops before export, and quantization comes after it")
    return options


def _cases(options):
    cases = [
        case._replace(**{name: getattr(options, name) for name in HubCase._field_defaults})
        for case in hub_cases.hub_cases(options.every_task)
        if case.task in (options.task or TASKS)
    ]
    # So that a run that is cut short is a fair sample.
    random.Random(0).shuffle(cases)
    if options.only:
        cases = [case for name in options.only for case in cases if case.model_type == name]
    share, shares = map(int, options.share.split("/"))
    return cases[share - 1 :: shares]


def main() -> int:
    options = _parse()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    speed_up_tracing()
    journal, lowers = options.journal or Path(os.devnull), not options.wrappers
    lines = journal.read_text().splitlines() if journal.exists() else []
    known = {tuple(key): status for key, status, *_ in map(json.loads, lines)}
    _warm_up(lowers)
    counts: Counter[str] = Counter()
    for case in _cases(options):
        key = (*case, "file" if lowers else "wrapper")
        if (status := known.get(key)) is None or status in options.again:
            status, symptom, _ = outcome = _in_a_process(case, lowers)
            with journal.open("a") as file:
                print(json.dumps([key, *outcome]), file=file)
            if status != RIGHT:
                print(f"{status}: {case.model_type} {case.task}\n    {symptom}", flush=True)
        counts[status] += 1
    # Extensions report what is still frozen at exit as leaked.
    gc.unfreeze()
    print(f"{counts.total()} cases:", ", ".join(f"{counts[s]} {s}" for s in STATUSES))
    return int(bool(counts[WRONG] or counts[FAILS]))


if __name__ == "__main__":
    sys.exit(main())
