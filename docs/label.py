"""Scores how well each text describes an image.

unclone lower hf:google/siglip-base-patch16-224 -o siglip.pte
python docs/label.py siglip.pte google/siglip-base-patch16-224 photo.jpg TEXT...
"""

from __future__ import annotations

import sys

from unclone.backends import Runner

# isort: split
import numpy as np
import pillow_heif
import torch
from executorch.runtime import Runtime
from PIL import Image, ImageOps
from transformers import AutoProcessor


def read_image(path: str) -> Image.Image:
    """Upright, and with 8 bits for each of red, green and blue."""
    pillow_heif.register_heif_opener()
    # Given a path, Pillow scrambles a grey TIFF that is stored on its side.
    with open(path, "rb") as stream, Image.open(stream) as opened:
        image = ImageOps.exif_transpose(opened)
    # Pillow converts a grey image of over 8 bits by clipping it at 255.
    if image.mode in ("I", "F"):
        raise ValueError(f"{path} has 32-bit or signed pixels, and does not say which is white.")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def scores(program: str, model: str, image: Image.Image, texts: list[str]) -> torch.Tensor:
    """How likely each text is to describe the image."""
    runner, processor = Runner(program), AutoProcessor.from_pretrained(model)
    # SigLIP was trained on texts of its full length, and has no mask. CLIP takes any length.
    settings = {"padding": "max_length", "max_length": runner.run("get_max_seq_len")}
    given = processor(images=image, text=texts, truncation=True, return_tensors="pt", **settings)
    tokens = given["input_ids"]
    masks = given.get("attention_mask", torch.ones_like(tokens))
    rows = zip(tokens.split(1), masks.split(1), strict=True)
    of_texts = torch.cat([runner.run("text_encoder", *row) for row in rows])
    of_image = runner.run("image_encoder", given["pixel_values"])[0]
    logits = of_texts @ of_image * runner.run("get_logit_scale")
    # A model with a bias, such as SigLIP, judges each text alone. CLIP only compares them.
    if "get_logit_bias" in Runtime.get().load_program(program).method_names:
        return (logits + runner.run("get_logit_bias")).sigmoid()
    return logits.softmax(0)


if __name__ == "__main__":
    program, model, path, *texts = sys.argv[1:]
    chances = scores(program, model, read_image(path), texts)
    for chance, text in zip(chances, texts, strict=True):
        print(f"{chance:6.1%}  {text}")
