"""What a shorter window does to Whisper's time and to its transcripts."""

from __future__ import annotations

import argparse
import difflib
import re
import runpy
import statistics
import tempfile
import time
from pathlib import Path

from unclone.backends import Runner

# isort: split
from timing import print_table, quiet, set_threads

from unclone.scripts.cli import main as unclone

_NAME, _SECONDS = "openai/whisper-tiny", (30, 20, 15, 10, 5)
_EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[2] / "docs/transcribe.py"))


def _lowered(folder: Path, seconds: int) -> Path:
    if not (path := folder / f"whisper-{seconds}.pte").exists():
        window = ["--audio_seconds", str(seconds)] * (seconds < max(_SECONDS))
        assert not unclone(["lower", f"hf:{_NAME}", "-o", str(path), "--log_mel", *window])
    return path


def _changed_words(ours: list[str], whole: list[str]) -> int:
    edits = difflib.SequenceMatcher(None, whole, ours, autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sounds", type=Path, help="a folder of wav files of English speech")
    parser.add_argument("--keep", type=Path, help="a folder for the files, which are then reused")
    options = parser.parse_args()
    quiet()
    sounds = (_EXAMPLE["read_sound"](path) for path in sorted(options.sounds.glob("*.wav")))
    clips = [sound for sound in sounds if len(sound) <= min(_SECONDS) * _EXAMPLE["RATE"]]
    with tempfile.TemporaryDirectory() as temporary:
        paths = {
            seconds: _lowered(options.keep or Path(temporary), seconds) for seconds in _SECONDS
        }
        set_threads(2)
        runners = {seconds: Runner(path) for seconds, path in paths.items()}
    words: dict[int, list[list[str]]] = {seconds: [] for seconds in runners}
    times: dict[int, list[float]] = {seconds: [] for seconds in runners}
    for clip in clips:
        for seconds, runner in runners.items():
            start = time.perf_counter()
            text = _EXAMPLE["transcribe"](runner, _NAME, clip)
            times[seconds].append(time.perf_counter() - start)
            words[seconds].append(re.findall(r"[\w']+", text.lower()))
    whole, rows = words[max(_SECONDS)], []
    for seconds, own in words.items():
        changes = list(map(_changed_words, own, whole))
        rows.append(
            {
                "window": f"{seconds} s",
                "median ms": f"{statistics.median(times[seconds]) * 1e3:.0f}",
                "same words": f"{changes.count(0)} of {len(clips)}",
                "over twice as long": sum(
                    len(a) > 2 * len(b) for a, b in zip(own, whole, strict=True)
                ),
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
