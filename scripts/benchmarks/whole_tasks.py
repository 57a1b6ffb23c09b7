"""torchvision's detectors and transformers' VITS, lowered as they are and held to the originals.

The weights are random. A detector's norms are fitted to the photographs, so that its scores differ.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from timing import interleaved, print_table, quiet, set_threads
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.transforms.functional import to_tensor

from unclone.backends import Runner, lower
from unclone.backends.pte import read_program
from unclone.backends.pte.stats import inspect_pte
from unclone.scripts import cli, exporting

_SMALLER = {"min_size": 320, "max_size": 480}
DETECTORS: dict[str, Callable[..., Any]] = {
    "ssdlite": detection.ssdlite320_mobilenet_v3_large,
    "retinanet": partial(detection.retinanet_resnet50_fpn, **_SMALLER),
    "faster_rcnn": partial(detection.fasterrcnn_resnet50_fpn, **_SMALLER),
}
_TEXTS = ("hi", "the train leaves at nine", "a size that depends on data works like any other")


def _photographs(paths: list[str]) -> list[Tensor]:
    """scikit-learn's two, and then these at the same size."""
    images = [Image.open(path).convert("RGB") for path in (*load_sample_images().filenames, *paths)]
    return [to_tensor(image.resize(images[0].size)) for image in images]


def _detector(name: str, photographs: list[Tensor], blank: Tensor) -> Any:
    """Its threshold is just above the best score in `blank`."""
    torch.manual_seed(0)
    model = DETECTORS[name](weights_backbone=None).eval().requires_grad_(False)
    for key, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
            # As in a trained network, a residual block changes its input only a little.
            layer.weight.fill_(0.2 if key.endswith("bn3") else 1.0)
        elif key.endswith("classification_head.cls_logits"):
            layer.weight.mul_(30)
    model(photographs[:2])
    scoring, model = getattr(model, "roi_heads", model), model.eval()
    scoring.score_thresh = 0.0
    scoring.score_thresh = float(model([blank])[0]["scores"].max()) * 1.01
    return model


def _shared_boxes(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> int:
    """In any order, since rounding can swap two close scores. To a tenth of a pixel."""
    are_near = (ours["boxes"][:, None] - theirs["boxes"]).abs().amax(2) < 0.1
    are_near &= ours["scores"][:, None].isclose(theirs["scores"], rtol=1e-3)
    return int((are_near & (ours["labels"][:, None] == theirs["labels"])).any(0).sum())


def _detect(name: str, path: Path, options: Any) -> tuple[str, Callable[[], Any], Any]:
    photographs = _photographs(options.photographs)
    blank = torch.stack(photographs[:2]).mean((0, 2, 3))[:, None, None].repeat(1, 427, 640)
    model = _detector(name, photographs, blank)
    if not path.exists():
        program = exporting.export(model, (photographs[:1],))
        path.write_bytes(lower(program, processor=options.processor).buffer)
    runner, counts = Runner(path), []
    for image in (*photographs, blank):
        (theirs,) = model([image])
        ours = dict(zip(theirs, runner.run_flat("forward", [image]), strict=True))
        counts.append(f"{_shared_boxes(ours, theirs)}/{len(theirs['boxes'])}")
        if len(ours["boxes"]) != len(theirs["boxes"]):
            counts[-1] += f" (of {len(ours['boxes'])})"
    return f"boxes {', '.join(counts)}", partial(model, photographs[1:2]), photographs[1:2]


def _speak(path: Path, processor: str) -> tuple[str, Callable[[], Any], Any]:
    """MMS's sizes, which are the defaults. As its tokenizer does, a blank goes between letters."""
    import transformers

    torch.manual_seed(0)
    model = transformers.VitsModel(transformers.VitsConfig()).eval()
    if not path.exists():
        model.save_pretrained(folder := path.with_suffix(""))
        flags = "--processor", processor, "--no-verify"
        if cli.main(["lower", f"hf:{folder}", "-o", str(path), *flags]):
            raise SystemExit(1)
    model.noise_scale = model.noise_scale_duration = 0.0
    runner, errors = Runner(path), []
    for text in _TEXTS:
        tokens = torch.zeros(1, 2 * len(text) + 1, dtype=torch.int64)
        tokens[0, 1::2] = torch.tensor([ord(letter) % 32 + 1 for letter in text])
        inputs = [tokens, torch.tensor(0.0)]
        (ours,), theirs = runner.run_flat("forward", inputs), model(tokens).waveform
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
        errors.append(f"{(ours - theirs).abs().max() / theirs.abs().max():.0e}")
    result = f"errors {', '.join(errors)}; {theirs.numel():,} samples"
    return result, partial(model, tokens), inputs


def _row(name: str, folder: Path, options: Any) -> dict[str, Any]:
    path, start = folder / f"{name}_{options.processor}.pte", time.process_time()
    result, eager, inputs = (
        _speak(path, options.processor) if name == "vits" else _detect(name, path, options)
    )
    steps = read_program(buffer := path.read_bytes()).methods["forward"].instructions
    row = {
        "": name,
        "against eager": result,
        "CPU seconds": f"{time.process_time() - start:.0f}",
        "arena MB": f"{inspect_pte(buffer).arena / 1e6:.0f}",
        "portable convolutions": sum("convolution" in step.op for step in steps),
    }
    if not (rounds := options.rounds):
        return row
    runner = Runner(path)
    calls = {"unclone": lambda _: runner.run_flat("forward", inputs), "eager": lambda _: eager()}
    return row | {f"{who}, ms": f"{t * 1e3:.0f}" for who, t in interleaved(calls, rounds).items()}


def main() -> None:
    known = [*DETECTORS, "vits"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=known, help=f"default: all of {', '.join(known)}")
    add("--rounds", type=int, default=3, help="0 only lowers and compares")
    add("--processor", choices=("arm", "x86"), default="x86", help="what to lower for")
    add("--photographs", nargs="+", default=[], metavar="FILE", help="more images to compare on")
    add("--keep", type=Path, help="a folder for the files; those that it holds are used again")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown name: {', '.join(sorted(unknown))}")
    quiet()
    set_threads(2 if options.rounds else 1)
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        print_table([_row(name, folder, options) for name in options.names])


if __name__ == "__main__":
    main()
