"""Two turns of a chat through ExecuTorch's `TextLLMRunner`, which Android and iOS apps use too.

unclone lower hf:HuggingFaceTB/SmolLM2-135M-Instruct -o smollm.pte --logits last
python docs/chat.py smollm.pte tokenizer.json
"""

from __future__ import annotations

import sys

import executorch.runtime  # noqa: F401  (must load before any kernel library)

# isort: split
import executorch.kernels.quantized  # noqa: F401
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner


def answer(runner: TextLLMRunner, prompt: str, most_tokens: int = -1) -> str:
    """Goes on from the earlier turns, until the end token, `most_tokens` or the cache's end."""
    pieces: list[str] = []
    config = GenerationConfig(echo=False, temperature=0.0, max_new_tokens=most_tokens)
    runner.generate(prompt, config, pieces.append)
    return "".join(pieces)


def main(program: str, tokenizer: str) -> None:
    runner = TextLLMRunner(program, tokenizer)
    for question in ("What is the capital of France?", "And of Italy?"):
        answer(runner, f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n", 40)


if __name__ == "__main__":
    main(*sys.argv[1:])
