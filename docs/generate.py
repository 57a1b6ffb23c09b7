"""Greedy generation with a prefill and a decode method that share one cache.

python docs/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"
"""

from __future__ import annotations

import sys
from typing import Any

from unclone.backends import Runner, lower

# isort: split
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from unclone.scripts.huggingface import Decoder

CACHE_LENGTH = 128


def generate(model: Any, prompt: list[int], count: int) -> list[int]:
    decoder = Decoder(model.eval().requires_grad_(False), CACHE_LENGTH)
    length = torch.export.Dim("length", min=2, max=CACHE_LENGTH - 1)
    tokens, positions = torch.tensor([prompt]), torch.arange(len(prompt))
    programs = {
        "prefill": torch.export.export(
            decoder, (tokens, positions), dynamic_shapes=({1: length}, {0: length})
        ),
        "decode": torch.export.export(decoder, (torch.tensor([[0]]), torch.tensor([0]))),
    }
    runner = Runner(lower(programs, constant_methods={"get_max_seq_len": CACHE_LENGTH}))

    generated = [int(runner.run("prefill", tokens, positions)[0, -1].argmax())]
    for position in range(len(prompt), len(prompt) + count - 1):
        logits = runner.run("decode", torch.tensor([generated[-1:]]), torch.tensor([position]))
        generated.append(int(logits[0, -1].argmax()))
    return generated


def generate_with_transformers(model: Any, prompt: list[int], count: int) -> list[int]:
    tokens = model.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None
    )
    return tokens[0, len(prompt) :].tolist()


def main(name: str, text: str) -> int:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer.encode(text)
    expected = generate_with_transformers(model, prompt, 40)
    actual = generate(model, prompt, 40)
    print(tokenizer.decode(prompt + actual))
    print("The same 40 tokens as transformers." if actual == expected else "The tokens differ.")
    return int(actual != expected)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
