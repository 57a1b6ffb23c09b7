"""Loss, size and speed of pretrained networks in static int8, beside plain PT2E and ONNX Runtime.

All three get the same samples, and are judged on inputs from other sources. Files are kept in
FOLDER, and those that are there are not made again. It needs Debian's opencv-doc,
lomiri-wallpapers-16.04, plasma-workspace-wallpapers, pocketsphinx-testdata and
asterisk-core-sounds-en-wav, and what arm.py needs.
"""

from __future__ import annotations

import argparse
import difflib
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
import transformers
from arm_model import CORES, model_call
from contenders import ONNX, OURS, stock_that_loads
from models import Workload, with_pt2e
from PIL import Image
from quantizing import collect_recordings
from timing import interleaved, print_table, quiet, set_threads
from torch import Tensor, nn

from unclone.backends import lower_quantized
from unclone.backends.quantization.measures import Tally
from unclone.scripts.huggingface import samples

SPEECH = "facebook/wav2vec2-base-960h"
MODELS = {
    "resnet50": "microsoft/resnet-50",
    "resnet18": "timm/resnet18.a1_in1k",
    "efficientnet": "timm/efficientnet_b0.ra_in1k",
    "mobilenet": "timm/mobilenetv3_small_100.lamb_in1k",
    "vit": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "wav2vec2": SPEECH,
}
PT2E = "PT2E"
_SHARE = Path("/usr/share")
# These packages have drawings too.
_OPENCV = """aero1 aero3 aloeL apple baboon basketball1 blox board building butterfly chicky_512
    ela_original fruits graf1 home leuvenA licenseplate_motion messi5 orange rubberwhale1 smarties
    squirrel_cls starry_night stuff sudoku""".split()
_PLASMA = """BytheWater ColdRipple ColorfulCups DarkestHour EveningGlow FallenLeaf Grey Kite
    OneStandsOut Path summer_1am""".split()
_SAMPLES, _JUDGED, _CLIP = 50, 104, 32_000


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def crop(photographs: Sequence[Path], count: int, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    rng = random.Random(0)
    for first, path in enumerate(photographs):
        photo = Image.open(path).convert("RGB")
        photo.thumbnail((1024, 1024))
        for number in range(first, count, len(photographs)):
            side = round(min(photo.size) * rng.uniform(0.5, 1))
            left, top = (rng.randint(0, size - side) for size in photo.size)
            photo.crop((left, top, left + side, top + side)).save(folder / f"{number}.jpg")
    return folder


def images(name: str, folder: Path) -> list[list[Tensor]]:
    given, unseen = folder / "opencv", folder / "wallpapers"
    if not unseen.exists():
        data = _SHARE / "doc/opencv-doc/examples/data"
        crop([next(data.glob(f"{one}.*")) for one in _OPENCV], _SAMPLES, given)
        plasma = (_SHARE / "wallpapers" / one / "contents/images/2560x1600.jpg" for one in _PLASMA)
        crop([*sorted(_SHARE.glob("backgrounds/*_by_*.jpg")), *plasma], _JUDGED, unseen)
    return [samples.images(one, name, [1, 3, 224, 224]) for one in (given, unseen)]


def _clips(folder: Path) -> list[list[Tensor]]:
    """Pieces of two seconds: of read books and spoken cards, and of telephone prompts."""
    given, unseen = collect_recordings(folder / "read", folder / "telephone")
    sounds = (samples.sounds(one, SPEECH, "input_values") for one in (given, unseen))
    pieces = [
        [piece[None] for x in own if x.numel() >= _CLIP for piece in x[0].unfold(0, _CLIP, step)]
        for own, step in zip(sounds, (_CLIP // 2, _CLIP), strict=True)
    ]
    return [pieces[0], pieces[1][:_JUDGED]]


def _write(contender: str, model: nn.Module, given: Sequence[Tensor], path: Path) -> None:
    workload = Workload(model, lambda call: (given[call],))
    if contender == ONNX:
        peers.write_onnx(workload, source := path.with_suffix(".float.onnx"))
        peers.write_onnx_int8(workload, source, path, False, len(given))
    elif contender == PT2E:
        path.write_bytes(stock_that_loads(with_pt2e(workload, calls=len(given)).export()).buffer)
    else:
        calls = [(x,) for x in given]
        lowered = lower_quantized(workload.export(), calls, quantize="int8", measure="top1")
        print(*lowered.report.loss.notes if lowered.report.loss else [], sep="\n")
        path.write_bytes(lowered.buffer)


def loss(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> dict[str, str]:
    tally = Tally("top1")
    for got, wanted in zip(actual, expected, strict=True):
        tally.add([got], [wanted], None)
    figures = tally.result()[1]
    same = figures["agreement"]
    if name == SPEECH:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SPEECH)
        theirs, ours = (
            " ".join(tokenizer.decode(logits[0].argmax(1)) for logits in own).split()
            for own in (expected, actual)
        )
        blocks = difflib.SequenceMatcher(None, theirs, ours, autojunk=False).get_matching_blocks()
        same = sum(block.size for block in blocks) / len(theirs)
    return {"KL": f"{figures['kl']:.4f}", "same class or word": f"{same:.1%}"}


def load(key: str, folder: Path) -> tuple[nn.Module, list[Tensor], list[Tensor]]:
    """The model, its samples, and the inputs that judge it."""
    name = MODELS[key]
    is_speech = name == SPEECH
    auto = (
        transformers.AutoModelForCTC if is_speech else transformers.AutoModelForImageClassification
    )
    given, unseen = _clips(folder) if is_speech else images(name, folder)
    return _Logits(auto.from_pretrained(name)).eval(), given, unseen


def _rows(
    key: str, folder: Path, contenders: Sequence[str], is_timed: bool
) -> list[dict[str, str]]:
    model, given, unseen = load(key, folder)
    expected, rows = [model(x) for x in unseen], {}
    calls: dict[str, Callable[[int], Any]] = {}
    for contender in contenders:
        path = folder / f"{key}.{contender}.{'onnx' if contender == ONNX else 'pte'}"
        if not path.exists():
            start = time.process_time()
            _write(contender, model, given, path)
            path.with_suffix(".seconds").write_text(f"{time.process_time() - start:.0f}")
        if contender != ONNX and not (cycles := path.with_suffix(".cycles")).exists():
            call = model_call(path.read_bytes(), unseen[:1], CORES["A76"])
            cycles.write_text(f"{call.cycles / 1e6:.0f}")
        run = peers.load(path, 2)
        calls[contender] = partial(lambda run, _: run((unseen[0],)), run)
        rows[contender] = {
            "model": key,
            "by": contender,
            **loss(MODELS[key], [run((x,)).clone() for x in unseen], expected),
            "MB": f"{path.stat().st_size / 1e6:.1f}",
            "A76, M cycles": "" if contender == ONNX else cycles.read_text(),
            "CPU s to make": path.with_suffix(".seconds").read_text(),
        }
    for contender, seconds in interleaved(calls, 10).items() if is_timed else ():
        rows[contender]["ms"] = f"{seconds * 1e3:.1f}"
    return [*rows.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--by", nargs="+", default=[OURS, PT2E, ONNX])
    parser.add_argument("--untimed", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    quiet()
    if not options.untimed:
        set_threads(2)
    with torch.no_grad():
        for key in options.models or MODELS:
            print_table(_rows(key, options.folder, options.by, not options.untimed))


if __name__ == "__main__":
    main()
