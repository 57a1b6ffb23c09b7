"""From a wav file of English speech to its text.

unclone lower hf:openai/whisper-tiny -o whisper.pte --log_mel
python docs/transcribe.py whisper.pte openai/whisper-tiny speech.wav
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from unclone.backends import Runner

# isort: split
import torch
from scipy import signal
from scipy.io import wavfile
from transformers import AutoTokenizer, GenerationConfig

RATE = 16_000


def read_wav(path: str) -> torch.Tensor:
    """A file of 16-bit samples, as mono between -1 and 1."""
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(1) / 2**15
    return torch.from_numpy(signal.resample_poly(mono, RATE, rate)).float()


@functools.cache
def settings_of(model: str) -> tuple[Any, GenerationConfig]:
    tokenizer = AutoTokenizer.from_pretrained(model, language="en", task="transcribe")
    return tokenizer, GenerationConfig.from_pretrained(model)


def transcribe(runner: Runner, model: str, sound: torch.Tensor) -> str:
    tokenizer, config = settings_of(model)
    tokens = list(tokenizer.prefix_tokens)
    encoded, prompt = runner.run("encoder", runner.run("forward", sound)), len(tokens)
    for position in range(runner.run("get_max_seq_len")):
        token, at = torch.tensor([[tokens[position]]]), torch.tensor([position])
        logits = runner.run("text_decoder", token, encoded, at)[0, 0].numpy()
        # Whisper's configuration lists tokens that it must not write, or not write first.
        logits[config.suppress_tokens] = -torch.inf
        if position == prompt - 1:
            logits[config.begin_suppress_tokens] = -torch.inf
        if position >= prompt - 1:
            tokens.append(int(logits.argmax()))
        if tokens[-1] == tokenizer.eos_token_id:
            break
    return tokenizer.decode(tokens, skip_special_tokens=True).strip()


if __name__ == "__main__":
    program, model, path = sys.argv[1:]
    print(transcribe(Runner(program), model, read_wav(path)))
