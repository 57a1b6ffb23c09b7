"""SmolVLM-256M in `MultimodalRunner`: its answers, its loss, and its time to the first token.

FOLDER gets the files. It needs the Debian packages of photographs that static_int8.py names.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import tokens

# isort: split
import torch
import transformers
from executorch.exir import EdgeCompileConfig
from PIL import Image
from timing import interleaved, print_table, quiet, set_threads

from unclone.backends import Runner
from unclone.backends.quantization.measures import Tally
from unclone.backends.stock import lower_stock
from unclone.scripts.huggingface import export, kinds
from unclone.scripts.huggingface.options import HuggingFaceOptions

sys.path.append(str(Path(__file__).parents[2] / "docs"))
import describe

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_DATA = Path("/usr/share/doc/opencv-doc/examples/data")
_PHOTOGRAPHS = ("messi5", "squirrel_cls", "fruits", "home", "butterfly", "aero1")
_QUESTION, _ONE_TILE = "What is in this picture?", {"do_image_splitting": False}


def _stock(path: Path) -> Path:
    """Of the same methods, without what clears the cache, which stock cannot lower."""
    if not path.exists():
        options = HuggingFaceOptions()
        hub = export.HubModel(*kinds.load(MODEL, options), options)
        decoder: Any = hub.wrapped.methods["text_decoder"].module.decoder
        decoder.used = None
        facts = hub.wrapped.constant_methods()
        # Edge's verifier objects to `bucketize`, which the runtime has.
        lenient = EdgeCompileConfig(_check_ir_validity=False)
        stock = lower_stock(hub.programs(print), constant_methods=facts, compile_config=lenient)
        path.write_bytes(stock.buffer)
    return path


def _loss(path: Path, model: Any, cases: list[tuple[Any, torch.Tensor]]) -> float:
    """On the float model's own answers."""
    runner, tally = Runner(path), Tally("kl")
    for given, text in cases:
        asked, pixels = given["input_ids"].shape[1], given["pixel_values"]
        rows = runner.run("token_embedding", text)
        rows[text == model.config.image_token_id] = runner.run("vision_encoder", pixels[0])[0]
        spans = [(0, asked), *((at, at + 1) for at in range(asked, text.shape[1]))]
        ours = [runner.run("text_decoder", rows[:, a:b], torch.arange(a, b)) for a, b in spans]
        tally.add(
            [torch.cat(ours, 1)], [model(text, pixel_values=pixels).logits[:, asked - 1 :]], None
        )
    return tally.result()[1]["kl"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=3, help="0 compares, and any other times")
    options = parser.parse_args()
    (folder := options.folder).mkdir(parents=True, exist_ok=True)
    quiet()
    paths = {
        "float32": tokens.lowered(MODEL, folder / "float32.pte"),
        "260MB": tokens.lowered(
            MODEL,
            folder / "260MB.pte",
            "--target-size=260MB",
            "--samples=/usr/share/backgrounds/mate/nature",
        ),
        "stock": _stock(folder / "stock.pte"),
    }
    set_threads(2 if options.rounds else 1)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    images = [Image.open(_DATA / f"{name}.jpg") for name in _PHOTOGRAPHS]
    questions = [describe.question(processor, one, _QUESTION, **_ONE_TILE) for one in images]
    load = partial(describe.load_runner, model=MODEL, kind=describe.MultimodalRunner)
    if options.rounds:
        inputs = describe.inputs_of(processor, questions[0])

        def prefill(runner: Any, _: int) -> None:
            runner.reset()
            runner.prefill(inputs)

        calls = {name: partial(prefill, load(str(path))) for name, path in paths.items()}
        print_table(
            [{name: f"{s:.2f} s" for name, s in interleaved(calls, options.rounds).items()}]
        )
        return
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    runner, cases = load(str(paths["float32"])), []
    # The last is cut into tiles, as the processor does by default.
    for given in (*questions, describe.question(processor, images[0], _QUESTION)):
        text = model.generate(**given, do_sample=False, max_new_tokens=64)
        theirs = text[0, given["input_ids"].shape[1] :].tolist()
        is_same = describe.answer(runner, processor, given, 64) == theirs
        print(is_same, text.shape[1], processor.decode(theirs), flush=True)
        cases.append((given, text[:, :-1]))
    with torch.no_grad():
        loss = _loss(paths["260MB"], model, cases[:-1])
    print(f"{paths['260MB'].stat().st_size:,} bytes; KL {loss:.4f}")


if __name__ == "__main__":
    main()
