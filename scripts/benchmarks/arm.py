"""Modelled cycles on a big and a little Arm core, beside stock. Of a .pte file, by operator."""

from __future__ import annotations

import argparse
import hashlib
import json
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
from architectures import ARCHITECTURES
from arm_model import CORES, model_call, model_ncnn_call
from contenders import DIRECT, NCNN, OUR_QUANTIZER, OURS, STOCK, Files
from models import distance
from timing import print_table, quiet

from unclone.backends import pte
from unclone.backends.profiling.measure import invented_inputs

# Emulation runs some 50 million instructions a second, so the longest model gets a shorter input.
_MODELS = [name.replace("wav2vec2", "wav2vec2-short") for name in ARCHITECTURES]


def _modelled(
    files: Files, contender: str, core: str, ncnn: Path | None = None
) -> dict[str, float] | None:
    """The cycles, and the error against the float model. None if the file does not run."""
    path, inputs = files.path(contender), files.inputs(4)
    file = path.read_bytes()
    kept = path.with_name(f"{hashlib.sha256(file).hexdigest()[:16]}.{core}.json")
    if not kept.exists():
        try:
            if ncnn:
                call = model_ncnn_call(ncnn, path, inputs, CORES[core])
            else:
                call = model_call(file, inputs, CORES[core])
        except RuntimeError as error:
            if contender != STOCK:
                raise
            print(f"{contender} fails on {files.name} in {files.precision}: {str(error)[-200:]}")
            return None
        with torch.no_grad():
            expected = files.plain.module(*files.plain.inputs(4))
        result = torch.frombuffer(bytearray(call.output), dtype=inputs[0].dtype).view(
            expected.shape
        )
        kept.write_text(json.dumps({"cycles": call.cycles, "error": distance(result, expected)}))
    return dict(json.loads(kept.read_text()))


def compare(precision: str, folder: Path, options: argparse.Namespace) -> None:
    by = OUR_QUANTIZER if options.our_quantizer and precision == "int8" else OURS
    ncnn, contenders = options.ncnn, (options.over, by)
    rows, gains = [], defaultdict(list)
    for name in options.models:
        files, row = Files(folder, name, precision), {precision: name}
        for core in options.cores:
            base, ours = (_modelled(files, contender, core) for contender in contenders)
            assert ours
            both = [one for one in (base, ours) if one]
            row[f"{core}, M cycles"] = " → ".join(f"{one['cycles'] / 1e6:.1f}" for one in both)
            if base:
                gains[f"{core}, speed"].append(base["cycles"] / ours["cycles"])
                row[f"{core}, speed"] = f"{base['cycles'] / ours['cycles']:.2f}×"
            if ncnn and precision == "fp32" and (peer := _modelled(files, NCNN, core, ncnn)):
                gains[f"{core}, over ncnn"].append(peer["cycles"] / ours["cycles"])
                row[f"{core}, over ncnn"] = f"{peer['cycles'] / ours['cycles']:.2f}×"
                row["ncnn's error"] = f"{peer['error']:.1e}"
        rows.append(row | {"error": " → ".join(f"{one['error']:.1e}" for one in both)})
    means = {what: f"{statistics.geometric_mean(own):.2f}×" for what, own in gains.items()}
    print_table([*rows, {precision: "geometric mean"} | means])


def by_operator(path: Path, core: str) -> None:
    file = path.read_bytes()
    call = model_call(file, invented_inputs(pte.read_program(file).methods["forward"]), CORES[core])
    cycles, runs, moved = Counter[str](), Counter[str](), Counter[str]()
    for step in call.steps:
        cycles[step.name] += round(step.cycles)
        runs[step.name] += 1
        moved[step.name] += step.bytes_moved
    print_table(
        [
            {core: name, "runs": runs[name], "M cycles": f"{own / 1e6:.2f}"}
            | {"share": f"{own / call.cycles:.1%}", "MB of main memory": f"{moved[name] / 1e6:.1f}"}
            for name, own in cycles.most_common()
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=_MODELS, help="names as for speed.py, or one .pte file")
    add(
        "--precision", nargs="+", choices=("fp32", "fp16", "int8"), default=["fp32", "fp16", "int8"]
    )
    add("--cores", nargs="+", choices=CORES, default=list(CORES))
    add("--over", choices=(STOCK, DIRECT), default=STOCK, help="direct has weight_growth=0")
    add("--ncnn", type=Path, help="where ncnn's static library for aarch64 is installed")
    add("--our-quantizer", action="store_true", help="in int8, in place of PT2E")
    add("--keep", type=Path, help="a folder for files and results; those in it are used again")
    options = parser.parse_args()
    quiet()
    if options.models[0].endswith(".pte"):
        for core in options.cores:
            by_operator(Path(options.models[0]), core)
        return
    with tempfile.TemporaryDirectory() as temporary:
        for precision in options.precision:
            compare(precision, options.keep or Path(temporary), options)


if __name__ == "__main__":
    main()
