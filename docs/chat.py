"""Two turns of a chat through ExecuTorch's `TextLLMRunner`, which Android and iOS apps use too.

unclone lower hf:HuggingFaceTB/SmolLM2-135M-Instruct -o smollm.pte --logits last
python docs/chat.py smollm.pte HuggingFaceTB/SmolLM2-135M-Instruct
"""

from __future__ import annotations

import sys

import executorch.runtime  # noqa: F401  (must load before any kernel library)

# isort: split
import executorch.kernels.quantized  # noqa: F401
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from transformers import AutoTokenizer
from transformers.utils import cached_file


def generate(runner: TextLLMRunner, prompt: str, most_tokens: int = -1) -> list[str]:
    """Goes on from the earlier text, until the end token, `most_tokens` or the cache's end."""
    pieces: list[str] = []
    config = GenerationConfig(echo=False, temperature=0.0, max_new_tokens=most_tokens)
    runner.generate(prompt, config, pieces.append)
    return pieces


class Chat:
    def __init__(self, program: str, model: str) -> None:
        self.runner = TextLLMRunner(program, cached_file(model, "tokenizer.json"))
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.messages: list[dict[str, str]] = []
        self.in_cache = ""

    def ask(self, question: str, most_tokens: int = 100) -> str:
        self.messages.append({"role": "user", "content": question})
        text = self.tokenizer.apply_chat_template(
            self.messages, add_generation_prompt=True, tokenize=False
        )
        if not text.startswith(self.in_cache):
            # Some templates rewrite earlier turns.
            self.runner.reset()
            self.in_cache = ""
        *cached, last = generate(self.runner, text.removeprefix(self.in_cache), most_tokens)
        # The runner never feeds back its last token, so the next turn has to start with that.
        self.in_cache = text + "".join(cached)
        answer = "".join(cached) + ("" if last in self.tokenizer.all_special_tokens else last)
        self.messages.append({"role": "assistant", "content": answer})
        return answer


if __name__ == "__main__":
    chat = Chat(*sys.argv[1:])
    chat.ask("What is the capital of France?")
    chat.ask("And of Italy?")
