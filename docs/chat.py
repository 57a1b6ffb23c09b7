"""A chat through ExecuTorch's `TextLLMRunner`, which Android and iOS apps use too.

unclone lower hf:HuggingFaceTB/SmolLM2-135M-Instruct -o smollm.pte --logits last
python docs/chat.py smollm.pte HuggingFaceTB/SmolLM2-135M-Instruct [QUESTION...]
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import executorch.runtime  # noqa: F401  (must load before any kernel library)

# isort: split
import executorch.kernels.quantized  # noqa: F401
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from transformers import AutoTokenizer
from transformers.utils import cached_file


def load_runner(program: str, model: str, kind: type = TextLLMRunner) -> Any:
    """A runner that gives tokens as the vocabulary spells them, and adds none to a prompt.

    It would decode each token alone, which fails for a character of several, such as an emoji.
    """
    settings = json.loads(Path(cached_file(model, "tokenizer.json")).read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        path.write_text(json.dumps(settings | {"decoder": None, "post_processor": None}))
        return kind(program, str(path))


def generate(runner: Any, prompt: Any, most_tokens: int = -1) -> list[str]:
    """Goes on from the earlier text, until the end token, `most_tokens` or the cache's end."""
    pieces: list[str] = []
    # `warming` keeps the runner from printing each token itself.
    config = GenerationConfig(echo=False, warming=True, temperature=0, max_new_tokens=most_tokens)
    runner.generate(prompt, config, pieces.append)
    return pieces


class Chat:
    def __init__(self, program: str, model: str) -> None:
        self.runner = load_runner(program, model)
        self.tokenizer = AutoTokenizer.from_pretrained(model, clean_up_tokenization_spaces=False)
        self.messages: list[dict[str, str]] = []
        self.in_cache: list[int] = []

    def ask(self, question: str, most_tokens: int = 100) -> str:
        messages = [*self.messages, {"role": "user", "content": question}]
        tokenizer = self.tokenizer
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer.encode(text, add_special_tokens=False)
        # If this turn fails, the next one starts afresh.
        cached, self.in_cache = self.in_cache, []
        rest = tokenizer.decode(tokens[len(cached) :])
        if cached and cached + tokenizer.encode(rest, add_special_tokens=False) == tokens:
            text = rest
        else:
            # Some templates rewrite earlier turns, and an answer can end inside a character.
            self.runner.reset()
        written = tokenizer.convert_tokens_to_ids(generate(self.runner, text, most_tokens))
        # The runner never feeds back its last token, so the next turn has to start with that.
        self.in_cache = tokens + written[:-1]
        answer = tokenizer.decode(written, skip_special_tokens=True)
        self.messages = [*messages, {"role": "assistant", "content": answer}]
        return answer


if __name__ == "__main__":
    program, model, *questions = sys.argv[1:]
    chat = Chat(program, model)
    for question in questions or ("What is the capital of France?", "And of Italy?"):
        print(chat.ask(question))
