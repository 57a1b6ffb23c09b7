"""Says a text with a file from `unclone lower hf:MODEL`, where the model is a VITS.

python speak.py FILE.pte MODEL "TEXT" OUT.wav
"""

import sys
import wave

import torch
from transformers import AutoTokenizer

from unclone.backends import Runner


def speak(runner: Runner, model: str, text: str, variation: float = 1.0) -> torch.Tensor:
    """With a `variation` of 0, a text sounds the same each time."""
    tokens = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt")["input_ids"]
    return runner(tokens, torch.tensor(variation))[0]


def main(file: str, model: str, text: str, output: str) -> None:
    runner = Runner(file)
    samples, rate = speak(runner, model, text), runner.run("get_sampling_rate")
    with wave.open(output, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes((samples * 32767).short().numpy().tobytes())
    print(f"Wrote {len(samples) / rate:.1f} seconds to {output}")


if __name__ == "__main__":
    main(*sys.argv[1:])
