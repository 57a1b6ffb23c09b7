"""Finds the text that is closest in meaning to the first.

unclone lower hf:sentence-transformers/all-MiniLM-L6-v2 -o minilm.pte
python docs/embed.py minilm.pte sentence-transformers/all-MiniLM-L6-v2 QUERY TEXT...
"""

from __future__ import annotations

import sys

from unclone.backends import Runner

# isort: split
import torch
from transformers import AutoTokenizer


def embed(program: str, model: str, texts: list[str]) -> torch.Tensor:
    runner, tokenizer = Runner(program), AutoTokenizer.from_pretrained(model)
    size, length = runner.run("get_max_batch_size"), runner.run("get_max_seq_len")
    settings = {"padding": True, "truncation": True, "max_length": length, "return_tensors": "pt"}
    batches = (tokenizer(texts[at : at + size], **settings) for at in range(0, len(texts), size))
    return torch.cat([runner(**one) for one in batches])


if __name__ == "__main__":
    program, model, *texts = sys.argv[1:]
    query, *others = embed(program, model, texts)
    for text, embedding in zip(texts[1:], others, strict=True):
        print(f"{torch.cosine_similarity(query, embedding, 0):5.2f}  {text}")
