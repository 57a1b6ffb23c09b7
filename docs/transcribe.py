"""From a file of speech, such as wav or FLAC, to its text in the language that is spoken.

unclone lower hf:openai/whisper-tiny -o whisper.pte --log_mel
python docs/transcribe.py whisper.pte openai/whisper-tiny speech.wav

A file that was lowered with --recording_seconds takes a long recording, and gives times too.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator

from unclone.backends import Runner

# isort: split
import soundfile
import torch
from scipy import signal
from transformers import AutoTokenizer

RATE = 16_000
# In seconds.
FRAME, TIMESTAMP = 0.01, 0.02

tokenizer_of = functools.cache(AutoTokenizer.from_pretrained)


def read_sound(path: str) -> torch.Tensor:
    """Mono, between -1 and 1."""
    channels, rate = soundfile.read(path, always_2d=True)
    if not channels.size:
        raise ValueError(f"{path} holds no sound.")
    return torch.from_numpy(signal.resample_poly(channels.mean(1), RATE, rate)).float()


def write(runner: Runner, features: torch.Tensor, start: list[int], end: int) -> list[int]:
    """`start`, and what follows it in one window.

    After token 0, the file writes Whisper's prompt itself, first of all the language that it hears.
    """
    encoded, tokens = runner.run("encoder", features), [*start]
    for position in range(runner.run("get_max_seq_len") - 1):
        given = torch.tensor([[tokens[position]]]), encoded, torch.tensor([position])
        best = int(runner.run("text_decoder", *given).argmax())
        if best == end:
            break
        if position + 1 == len(tokens):
            tokens.append(best)
    return tokens


def transcribe(runner: Runner, model: str, sound: torch.Tensor) -> str:
    tokenizer = tokenizer_of(model)
    tokens = write(runner, runner.run("forward", sound), [0], tokenizer.eos_token_id)
    return tokenizer.decode(tokens[1:], skip_special_tokens=True).strip()


def segments(runner: Runner, sound: torch.Tensor, end: int) -> Iterator[tuple[float, float, list]]:
    """When each starts and stops, and its tokens."""
    features, done, start = runner.run("forward", sound), 0, [0]
    width, zero = runner.run("get_window_frames"), runner.run("get_first_timestamp")
    while (frames := min(width, features.shape[2] - done)) > 0:
        window = torch.nn.functional.pad(features[..., done : done + frames], (0, width - frames))
        tokens = write(runner, window, start, end)
        times = [place for place, token in enumerate(tokens) if token >= zero]
        # Later windows keep the first one's language.
        start, now = tokens[: times[0]], done * FRAME
        seconds = {place: (tokens[place] - zero) * TIMESTAMP for place in times}
        if len(times) < 3:
            words = [token for token in tokens[times[0] :] if token < zero]
            yield now, now + (seconds[times[-1]] or frames * FRAME), words
        else:
            for first, last in zip(times[::2], times[1::2], strict=False):
                yield now + seconds[first], now + seconds[last], tokens[first + 1 : last]
        # A last segment that was left open is heard again, in the next window.
        is_cut_off = len(times) >= 3 and len(times) % 2
        done += round(seconds[times[-2]] / FRAME) if is_cut_off else frames


if __name__ == "__main__":
    program, model, path = sys.argv[1:]
    runner, sound, tokenizer = Runner(program), read_sound(path), tokenizer_of(model)
    if "get_first_timestamp" in runner.methods:
        for first, last, tokens in segments(runner, sound, tokenizer.eos_token_id):
            print(f"{first:6.2f} {last:6.2f} {tokenizer.decode(tokens)}")
    else:
        print(transcribe(runner, model, sound))
