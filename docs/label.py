"""Scores how well each text describes an image.

unclone lower hf:google/siglip-base-patch16-224 -o siglip.pte
python docs/label.py siglip.pte google/siglip-base-patch16-224 photo.jpg TEXT...
"""

from __future__ import annotations

import sys

from unclone.backends import Runner

# isort: split
import torch
from PIL import Image
from transformers import AutoProcessor


def scores(program: str, model: str, image: Image.Image, texts: list[str]) -> torch.Tensor:
    """The share of each text, as a softmax gives it."""
    runner, processor = Runner(program), AutoProcessor.from_pretrained(model)
    # SigLIP was trained on texts of its full length, and has no mask. CLIP takes any length.
    settings = {"padding": "max_length", "max_length": runner.run("get_max_seq_len")}
    given = processor(images=image, text=texts, truncation=True, return_tensors="pt", **settings)
    tokens = given["input_ids"]
    masks = given.get("attention_mask", torch.ones_like(tokens))
    rows = zip(tokens.split(1), masks.split(1), strict=True)
    of_texts = torch.cat([runner.run("text_encoder", *row) for row in rows])
    of_image = runner.run("image_encoder", given["pixel_values"])[0]
    return (of_texts @ of_image * runner.run("get_logit_scale")).softmax(0)


if __name__ == "__main__":
    program, model, path, *texts = sys.argv[1:]
    shares = scores(program, model, Image.open(path).convert("RGB"), texts)
    for share, text in zip(shares, texts, strict=True):
        print(f"{share:4.0%}  {text}")
