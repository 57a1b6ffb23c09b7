"""Greedy generation with one method for the prompt and for each token.

The cache is that method's own state, so this works wherever the runtime does.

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


def generate(model: Any, prompt: list[int], count: int, load: Any = Runner) -> list[int]:
    if not 0 < len(prompt) <= CACHE_LENGTH - count:
        raise ValueError(f"The prompt has {len(prompt)} tokens. Give 1 to {CACHE_LENGTH - count}.")
    decoder = Decoder(model.eval().requires_grad_(False), CACHE_LENGTH)
    length = torch.export.Dim("length", min=1, max=CACHE_LENGTH - 1)
    example = (torch.tensor([[0, 0, 0]]), torch.arange(3))
    program = torch.export.export(decoder, example, dynamic_shapes=({1: length}, {0: length}))
    runner = load(lower(program))

    tokens, seen = list(prompt), 0
    while len(tokens) < len(prompt) + count:
        logits = runner(torch.tensor([tokens[seen:]]), torch.arange(seen, len(tokens)))
        seen = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def generate_with_transformers(model: Any, prompt: list[int], count: int) -> list[int]:
    # Without the mask, transformers takes a padding token in the prompt for padding.
    given, greedy = torch.tensor([prompt]), {"do_sample": False, "repetition_penalty": 1.0}
    mask = torch.ones_like(given)
    tokens = model.generate(
        given, attention_mask=mask, max_new_tokens=count, eos_token_id=None, **greedy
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
