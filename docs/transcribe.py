"""From a file of speech, such as wav or FLAC, to its text in the language that is spoken.

unclone lower hf:openai/whisper-tiny -o whisper.pte --log_mel
python docs/transcribe.py whisper.pte openai/whisper-tiny speech.wav
"""

from __future__ import annotations

import functools
import sys

from unclone.backends import Runner

# isort: split
import soundfile
import torch
from scipy import signal
from transformers import AutoTokenizer

RATE = 16_000

tokenizer_of = functools.cache(AutoTokenizer.from_pretrained)


def read_sound(path: str) -> torch.Tensor:
    """Mono, between -1 and 1."""
    channels, rate = soundfile.read(path, always_2d=True)
    if not channels.size:
        raise ValueError(f"{path} holds no sound.")
    return torch.from_numpy(signal.resample_poly(channels.mean(1), RATE, rate)).float()


def transcribe(runner: Runner, model: str, sound: torch.Tensor) -> str:
    tokenizer = tokenizer_of(model)
    encoded = runner.run("encoder", runner.run("forward", sound))
    # After token 0, the file writes Whisper's prompt itself, with the language that it hears.
    token, written = 0, []
    for position in range(runner.run("get_max_seq_len")):
        given = torch.tensor([[token]]), encoded, torch.tensor([position])
        token = int(runner.run("text_decoder", *given).argmax())
        if token == tokenizer.eos_token_id:
            break
        written.append(token)
    return tokenizer.decode(written, skip_special_tokens=True).strip()


if __name__ == "__main__":
    program, model, path = sys.argv[1:]
    print(transcribe(Runner(program), model, read_sound(path)))
