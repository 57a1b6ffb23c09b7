"""The `unclone` command's arguments and exit status. Imports nothing slow, for a quick --help."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import math
import os
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from unclone.backends import registry
from unclone.backends.quantization.settings import MEASURES, QEMBEDDINGS, QLINEARS, STATIC
from unclone.fx_passes.core import collector, versions
from unclone.scripts.huggingface.options import DTYPES, LOGITS, SENTENCES, TASKS

_MODEL_HELP = """\
MODEL is one of:
  FILE.pt2              a program saved by torch.export.save
  FILE.py:NAME          a function that returns (module, example_inputs[, dynamic_shapes])
  PACKAGE.MODULE:NAME   the same, in an importable module
  hf:ORG/MODEL          a Hugging Face model, by hub name or as hf:FOLDER

Loading a .pt2 or a Python file can run code: use only files that you trust.

example:
  unclone lower unclone.scripts.examples:streaming -o streaming.pte --compare
"""
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        from unclone.scripts.display.terminal import Terminal
    except Exception as error:
        # A broken installation, such as a torch that does not fit ExecuTorch.
        print(f"unclone: error: {error}", file=sys.stderr)
        return 1

    terminal = Terminal(verbose=options.verbose)
    try:
        verb = importlib.import_module(f"unclone.scripts.commands.{options.command}")
        with collector.slowed():
            status = verb.run(options, terminal)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        terminal.say("unclone: interrupted")
        return 130
    except BrokenPipeError:
        # A reader such as `head` closed the pipe. Redirect stdout, or the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        terminal.fail(error)
        return 1


def _count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def _positive(text: str) -> int:
    return _count(text, least=1)


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if not found or found[2] not in _UNITS or ("." in found[1] and _UNITS[found[2]] == 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64KiB or 1.5MB")
    return int(Decimal(found[1]) * _UNITS[found[2]])


def _numbers(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, numbers := [float(part) for part in text.split(",")])):
            return numbers
    raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers such as 0.5,0.4,0.4")


def _error(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def _share(text: str) -> float:
    if (number := _error(text)) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return number


def _bounds(text: str) -> int | dict[str, int]:
    if "=" not in text:
        return _positive(text)
    pairs = (part.rpartition("=") for part in text.split(","))
    return {name.strip(): _positive(most) for name, _, most in pairs}


def _budget(text: str) -> int | str:
    return text if text == "min" else _size(text)


def _name_or_position(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="unclone",
        description="Remove needless tensor copies from ExecuTorch programs.",
        epilog=_MODEL_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"unclone {versions.own()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        added.add_argument(
            "-v", "--verbose", action="store_true", help="show library logs and tracebacks"
        )
        return added

    lower = command("lower", "lower a model to a verified .pte", _MODEL_HELP)
    lower.add_argument("-o", "--output", required=True, metavar="OUT.pte", help="the file to write")
    lower.add_argument(
        "--compare", action="store_true", help="also lower with stock ExecuTorch, and time both"
    )
    lower.add_argument(
        "--no-verify", action="store_true", help="do not run the result against the original"
    )
    _add_model_options(lower)
    budgets = lower.add_argument_group("budgets (over one, the command fails and writes nothing)")
    budgets.add_argument("--max-copies", type=_count, metavar="N", help="copy instructions")
    budgets.add_argument("--max-copied-bytes", type=_size, metavar="SIZE", help="such as 64KiB")
    budgets.add_argument("--max-arena", type=_size, metavar="SIZE", help="such as 1.5MB")
    budgets.add_argument(
        "--max-delegate-copied-bytes", type=_size, metavar="SIZE", help="inside XNNPACK delegates"
    )
    budgets.add_argument("--max-error", type=_error, metavar="X", help="against the float model")

    explain = command("explain", "list the copies that remain, and why", _MODEL_HELP)
    explain.add_argument("--top", type=_positive, metavar="N", help="only the first N entries")
    explain.add_argument("--all", action="store_true", help="list those in installed packages too")
    _add_model_options(explain)

    profile = command("profile", "time a .pte or a model by operator, with its memory", _MODEL_HELP)
    add = profile.add_argument
    add("--top", type=_positive, metavar="N", help="the N slowest operators; default: 20")
    add("--json", action="store_true", help="print the whole profile as JSON")
    add("--method", metavar="NAME", help="only this method")
    add("--inputs", metavar="FILE.pt", help="a tuple of inputs, saved with torch.save")
    add("--data", metavar="FILE.ptd", help="the .pte's weights, if they are in a separate file")
    _add_model_options(profile, "FILE.pte|MODEL")
    profile.set_defaults(changed_model_options=_changed_model_options)

    adapter = command("adapter", "write one more adapter for a .pte lowered with --adapter")
    add = adapter.add_argument
    add("file", metavar="FILE.pte")
    add(
        "adapter", nargs="?", metavar="ADAPTER", help="a folder or a hub name; default: none at all"
    )
    add("-o", "--output", required=True, metavar="OUT.ptd", help="the file to write")

    inspect = command("inspect", "show the methods, kernels, copies and size of any .pte")
    inspect.add_argument("file", metavar="FILE.pte")
    form = inspect.add_mutually_exclusive_group()
    form.add_argument("--instructions", action="store_true", help="list every instruction")
    form.add_argument("--json", action="store_true", help="print the figures as JSON")

    check = command(
        "check", "check any .pte's use of memory, its loop counters and its weights' names"
    )
    check.add_argument("file", metavar="FILE.pte")
    return parser


def _changed_model_options(options: argparse.Namespace) -> list[str]:
    """The flags given that say how to lower a model."""
    parser = argparse.ArgumentParser()
    _add_model_options(parser)
    defaults = vars(parser.parse_args(["MODEL"]))
    changed = [name for name, value in defaults.items() if getattr(options, name) != value]
    return [f"--{name.replace('_', '-')}" for name in changed if name not in ("model", "html")]


def _add_model_options(parser: argparse.ArgumentParser, metavar: str = "MODEL") -> None:
    add = parser.add_argument
    switch = partial(add, action="store_true")
    repeatable = partial(add, action="append", default=[])
    add("model", metavar=metavar, help="see below")
    add(
        "--backend",
        choices=registry.NAMES,
        default="xnnpack",
        metavar="NAME",
        help=f"{', '.join(registry.NAMES)}; default: xnnpack",
    )
    add("--fallback", choices=registry.FALLBACKS, help="takes what the backend leaves")
    add(
        "--processor",
        choices=registry.PROCESSORS,
        default=registry.PROCESSORS[0],
        help="the family that the file should be fast on; it runs on any; default: arm",
    )
    repeatable(
        "--donate",
        type=_name_or_position,
        metavar="NAME",
        help="let the program work in this input's memory; a name or a position; repeatable",
    )
    switch("--strict-donation", help="fail if a donation cannot be used")
    add(
        "--fit",
        type=_budget,
        metavar="SIZE",
        help="run layers in pieces until the arena is at most SIZE, such as 512KiB; or min",
    )
    add(
        "--weight-growth",
        type=_size,
        metavar="SIZE",
        help="what faster convolutions may add to the file; default: 15%% of the weights, or 4MB",
    )
    add(
        "--max-data-size",
        type=_bounds,
        metavar="N",
        help="the bound of each size that depends on data and has none; or NAME=N,NAME=N",
    )
    switch("--exact", help="make only bit-exact rewrites")
    switch(
        "--store-zero-state",
        help="store large zero state too, for an app that writes to it before the first call",
    )
    switch(
        "--share-state",
        help="let methods share buffers of the same name; the app must share its arenas",
    )
    switch("--allow-training", help="keep dropout and batch norm as they are in training mode")
    switch(
        "--no-in-place-kernels",
        help="let no kernel overwrite its input; for kernel libraries other than ExecuTorch's",
    )
    repeatable(
        "--keep-portable",
        metavar="NODE",
        help="keep this node of the exported program out of the delegate; repeatable",
    )
    add("--report", metavar="FILE.json", help="write every decision as JSON")
    add("--html", metavar="FILE.html", help="write a page that compares the result with stock's")

    _add_quantization_options(parser.add_argument_group("quantization"))
    cache = partial(_add_in_both_spellings, parser.add_argument_group("caches of keys and values"))
    cache("cache_dtype", choices=("float16", "int8"), help="store them rounded to this dtype")
    cache("caller_cache", action="store_true", help="take all state as inputs that the app owns")
    cache(
        "rolling_cache",
        action=argparse.BooleanOptionalAction,
        help="keep only a sliding window and one call's tokens; default: for hf: models",
    )
    hub = parser.add_argument_group("Hugging Face models (named as in optimum-executorch)")
    hf = partial(_add_in_both_spellings, hub)
    hf("task", choices=TASKS, metavar="TASK", help=f"{', '.join(TASKS)}; default: the model's own")
    lengths = "default: what the model's library takes, or 1024 for generation"
    hf("max_seq_len", type=_positive, metavar="N", help=lengths)
    hf(
        "disable_dynamic_shapes",
        action="store_true",
        help="take exactly max_seq_len tokens, or one for generation",
    )
    hf("logits", choices=LOGITS, help="for generation, of which tokens; default: all")
    hf("max_prompt_len", type=_positive, metavar="N", help="for generation, most tokens in a call")
    batches = f"most texts in a call of an encoder; default: 1, or 8 for {SENTENCES}"
    hf("max_batch_size", type=_positive, metavar="N", help=batches)
    prompts = f"for {SENTENCES}, what the file puts before each text; default: the model's own"
    hf("prompt", metavar="TEXT", help=prompts)
    hf("log_mel", action="store_true", help="for Whisper, add `forward`: from samples to features")
    hf("audio_seconds", type=_positive, metavar="N", help="for Whisper, its window; default: 30")
    hf("timestamps", action="store_true", help="for Whisper, write each segment's times")
    longest = "for Whisper, take a recording of up to N seconds; implies --log_mel and --timestamps"
    hf("recording_seconds", type=_positive, metavar="N", help=longest)
    hf(
        "threshold",
        type=_share,
        metavar="X",
        help="for a detector, return the boxes above this score",
    )
    switched = "a LoRA adapter that the app loads from OUT.NAME.ptd; repeatable"
    hf("adapter", action="append", metavar="ADAPTER", help=switched)
    hf("image_size", type=_positive, metavar="N", help="default: what the model's processor gives")
    hf("dtype", choices=DTYPES, help="default: float32")


def _add_in_both_spellings(group: Any, name: str, **settings: Any) -> None:
    group.add_argument(*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")), **settings)


def _add_quantization_options(group: Any) -> None:
    add, both = group.add_argument, partial(_add_in_both_spellings, group)
    add("--target-size", type=_size, metavar="SIZE", help="choose each layer's bits to fit SIZE")
    add("--qlinear", choices=QLINEARS, help="quantize linear layers")
    groups = "default: 32 for 4 bits, else 0 (per row)"
    both("qlinear_group_size", type=_count, metavar="N", help=groups)
    add("--qembedding", choices=QEMBEDDINGS, help="quantize embeddings")
    both("qembedding_group_size", type=_count, metavar="N", help="default: as for linear layers")
    add("--quantize", choices=STATIC, help="weights and activations, calibrated on --samples")
    repeatable = {"action": "append", "default": [], "metavar": "MODULE"}
    add("--keep-float", **repeatable, help="leave these layers in float; * matches anything")
    add("--keep-8bit", **repeatable, help="give these layers at least 8 bits")
    add("--no-calibration", action="store_true", help="round without samples, for a first try")
    add("--uint8-image", action="store_true", help="with --quantize, take the image as uint8 NHWC")
    add("--pixel-mean", type=_numbers, default=[], metavar="R,G,B", help="of pixels from 0 to 1")
    add(
        "--pixel-std", type=_numbers, default=[], metavar="R,G,B", help="default: hf:'s, or 0 and 1"
    )
    samples = "a .pt list of input tuples; for hf:, a text file or a folder of images or wav files"
    add("--samples", metavar="PATH", help=samples)
    add("--measure", choices=MEASURES, help="of the loss; default: snr, or what fits an hf: task")
    add(
        "--float-model", metavar="MODEL", help="what a model that you quantized is measured against"
    )
