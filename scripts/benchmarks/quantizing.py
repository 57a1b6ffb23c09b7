"""Size, speed and loss of each recipe, on inputs that nothing was calibrated on.

Files are kept in FOLDER, and those that are there are not made again. It needs Debian's
espeak-ng, pocketsphinx-testdata and asterisk-core-sounds-en-wav.
"""

from __future__ import annotations

import argparse
import json
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from unclone.backends import Runner

# isort: split
import torch
import transformers
from models import SMOLLM
from timing import interleaved, print_table, quiet, set_threads
from torch import Tensor

from unclone.backends.quantization.measures import Tally
from unclone.scripts.huggingface import samples

# Written by a language model, for this purpose.
PROSE = Path(__file__).with_name("prose.txt")
MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
_CHAT = "--max_seq_len 4096 --max_prompt_len 512 --logits last"
# A model's name, the flags that all its recipes share, and the recipes.
RECIPES = {
    "smollm2": (
        SMOLLM,
        _CHAT,
        ["--target-size 105MB", "--target-size 90MB", "--qlinear 8da4w --qembedding 8w"],
    ),
    "minilm": (
        MINILM,
        "--task feature-extraction --max_seq_len 128",
        [
            "--target-size 20MB",
            "--qlinear 8da8w --qembedding 8w",
            "--qlinear 8da4w --qembedding 4w",
        ],
    ),
    "whisper": (WHISPER, "", ["--target-size 50MB", "--qlinear 8da4w --qembedding 8w"]),
}
_SPOKEN = 16
# What gives a file's loss in words, and what makes one timed call.
Trial = tuple[Callable[[Runner], str], Callable[[Runner], object]]


def _sentences(text: str) -> list[str]:
    found = re.findall(r"[A-Z][a-z]* [A-Za-z ,']{40,200}\.", " ".join(text.split()))
    return list(dict.fromkeys(found))


def _speak(sentences: list[str], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for number, sentence in enumerate(sentences):
        command = ["espeak-ng", "-v", "en-us", "-s", "150", "-w", str(folder / f"{number}.wav")]
        subprocess.run(command, input=sentence.encode(), check=True)


def collect_recordings(read: Path, telephone: Path) -> tuple[Path, Path]:
    """People's speech: ten clips at 16 kHz, and every second one of 60 long telephone prompts."""
    clips = Path("/usr/share/pocketsphinx/test/data").glob("*/*.wav")
    prompts = Path("/usr/share/asterisk/sounds/en_US_f_Allison").glob("*.wav")
    # Among the nine longest are some that exceed Whisper's 30 seconds.
    by_length = sorted(prompts, key=lambda path: (-path.stat().st_size, path.name))
    for folder, paths in ((read, clips), (telephone, by_length[9:69:2])):
        folder.mkdir(exist_ok=True)
        for path in paths:
            shutil.copy(path, folder)
    return read, telephone


def _make_samples(model: str, calibration: Path, unseen: Path) -> None:
    """Text is calibrated on Python's manual, and judged on the prose."""
    technical, prose = _sentences(" ".join(topics.values())), _sentences(PROSE.read_text())
    if model == "minilm":
        calibration.write_text("\n".join(technical))
        unseen.write_text("\n".join(prose))
    elif model == "whisper":
        _speak(technical[:_SPOKEN], calibration)
        unseen.mkdir(exist_ok=True)
        collect_recordings(unseen / "recorded", unseen / "recorded")
        _speak(prose[:_SPOKEN], unseen / "synthetic")


def _lower(name: str, flags: list[str], path: Path) -> None:
    def seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, command = seconds(), [sys.executable, "-m", "unclone.scripts", "lower", f"hf:{name}"]
    # With direct convolutions, sizes and speeds show what the precision alone does.
    subprocess.run([*command, "-o", str(path), "--weight-growth", "0", *flags], check=True)
    path.with_suffix(".json").write_text(json.dumps({"seconds": seconds() - start}))


def _figures(measure: str, pairs: Any) -> dict[str, float]:
    tally = Tally(measure)
    for actual, expected, text in pairs:
        tally.add([actual], [expected], text)
    return tally.result()[1]


def _smollm2(_: Path) -> Trial:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    texts = samples.texts(PROSE, SMOLLM, 256)
    expected = [model(text).logits for text in texts]

    def logits(run: Runner, text: Tensor) -> Tensor:
        return torch.cat([run(t, torch.tensor([at])) for at, t in enumerate(text.split(1, 1))], 1)

    def loss(run: Runner) -> str:
        found = _figures(
            "kl", ((logits(run, t), e, t) for t, e in zip(texts, expected, strict=True))
        )
        text = "KL {kl:.3f}, same top token {agreement:.0%}, perplexity {perplexity:.1f}"
        return text.format(**found)

    return loss, lambda run: run(texts[0][:, :1], torch.tensor([32]))


def _minilm(unseen: Path) -> Trial:
    model = transformers.AutoModel.from_pretrained(MINILM)
    lines = [
        (one["input_ids"], one["attention_mask"]) for one in samples.lines(unseen, MINILM, 1, 128)
    ]

    def loss(run: Runner) -> str:
        pairs = ((run(*line).mean(1), model(*line)[0].mean(1), None) for line in lines)
        return f"cosine {_figures('cosine', pairs)['cosine']:.4f}"

    longest = torch.full((1, 128), 2000), torch.ones(1, 128, dtype=torch.int64)
    return loss, lambda run: run(*longest)


def _whisper(unseen: Path) -> Trial:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(WHISPER)
    clips = {
        kind: samples.sounds(unseen / kind, WHISPER, "input_features")
        for kind in ("recorded", "synthetic")
    }
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    start = tokenizer.convert_tokens_to_ids(prompt)

    def greedy(following: Callable[[list[int]], Tensor]) -> list[int]:
        tokens = list(start)
        while tokens[-1] != tokenizer.eos_token_id and len(tokens) < 100:
            tokens.append(int(following(tokens).argmax()))
        return tokens

    def theirs(clip: Tensor) -> list[int]:
        encoded = model.get_encoder()(clip)
        return greedy(
            lambda t: model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([t])).logits[
                0, -1
            ]
        )

    def ours(run: Runner, clip: Tensor) -> list[int]:
        encoded = run.run("encoder", clip)

        def step(tokens: list[int]) -> Tensor:
            return run.run(
                "text_decoder",
                torch.tensor([tokens[-1:]]),
                encoded,
                torch.tensor([len(tokens) - 1]),
            )

        for length in range(1, len(start)):
            step(start[:length])
        return greedy(step)

    expected = {kind: list(map(theirs, ones)) for kind, ones in clips.items()}

    def equal(run: Runner, kind: str) -> str:
        pairs = list(zip((ours(run, clip) for clip in clips[kind]), expected[kind], strict=True))
        for pair in (pair for pair in pairs if pair[0] != pair[1]):
            print(*tokenizer.batch_decode(pair, skip_special_tokens=True), sep="\n", end="\n\n")
        return f"{sum(got == wanted for got, wanted in pairs)} of {len(pairs)} {kind}"

    def loss(run: Runner) -> str:
        return "equal transcripts: " + ", ".join(equal(run, kind) for kind in clips)

    return loss, lambda run: ours(run, clips["recorded"][0])


TRIALS = {"smollm2": _smollm2, "minilm": _minilm, "whisper": _whisper}


def _rows(model: str, paths: dict[str, Path], unseen: Path) -> list[list[str]]:
    loss, call = TRIALS[model](unseen)
    runners = {flags: Runner(path) for flags, path in paths.items()}
    losses = {flags: loss(run) for flags, run in runners.items()}
    timed = {flags: partial(lambda run, _=0: call(run), run) for flags, run in runners.items()}
    times = interleaved(timed, 15)
    return [
        [
            model,
            flags or "float32",
            f"{path.stat().st_size / 1e6:.1f}",
            f"{times[flags] * 1e3:.2f} ({times[''] / times[flags]:.2f}×)",
            losses[flags],
            f"{json.loads(path.with_suffix('.json').read_text())['seconds'] / 60:.1f}",
        ]
        for flags, path in paths.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(RECIPES))
    parser.add_argument(
        "--lower-only", action="store_true", help="make the files, and time nothing"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for model in options.models or RECIPES:
        name, shared, recipes = RECIPES[model]
        calibration, unseen = (
            options.folder / f"{model}-{use}" for use in ("calibration", "unseen")
        )
        _make_samples(model, calibration, unseen)
        paths = {
            flags: options.folder / f"{model}{flags.replace(' ', '-')}.pte"
            for flags in (*recipes, "")
        }
        for flags, path in paths.items():
            given = ["--samples", str(calibration)] if flags and calibration.exists() else []
            if not path.exists():
                _lower(name, [*shared.split(), *flags.split(), *given], path)
        if not options.lower_only:
            quiet()
            set_threads(2)
            with torch.no_grad():
                rows += _rows(model, paths, unseen)
    if rows:
        headings = "Model", "Flags", "MB", "ms", "Loss", "CPU minutes"
        print_table([dict(zip(headings, row, strict=True)) for row in rows])


if __name__ == "__main__":
    main()
