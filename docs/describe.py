"""A question about an image, through ExecuTorch's `MultimodalRunner`.

unclone lower hf:HuggingFaceTB/SmolVLM-256M-Instruct -o smolvlm.pte
python docs/describe.py smolvlm.pte HuggingFaceTB/SmolVLM-256M-Instruct photo.jpg "What is this?"
"""

from __future__ import annotations

import itertools
import sys
from typing import Any

from chat import generate, load_runner

# isort: split
from executorch.extension.llm.runner import MultimodalRunner, make_image_input, make_text_input
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoProcessor


def question(processor: Any, image: Image.Image, words: str, **settings: Any) -> Any:
    content = [{"type": "image"}, {"type": "text", "text": words}]
    messages = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    settings |= {"add_special_tokens": False, "return_tensors": "pt"}
    return processor(text=[prompt], images=[[image]], **settings)


def inputs_of(processor: Any, given: Any) -> list[Any]:
    """The processor marks each image, or each tile of one, with a run of one token."""
    tokens, pixels = given["input_ids"][0].tolist(), given["pixel_values"]
    images, inputs = list(pixels.flatten(0, -4)), []
    marker = AutoConfig.from_pretrained(processor.tokenizer.name_or_path).image_token_id
    each = tokens.count(marker) // len(images)
    for is_image, run in itertools.groupby(tokens, lambda token: token == marker):
        if is_image:
            inputs += [make_image_input(images.pop(0).contiguous()) for _ in [*run][::each]]
        else:
            inputs.append(make_text_input(processor.decode([*run])))
    return inputs


def answer(runner: MultimodalRunner, processor: Any, given: Any, most: int = 100) -> list[int]:
    runner.reset()
    pieces = generate(runner, inputs_of(processor, given), most)
    return processor.tokenizer.convert_tokens_to_ids(pieces)


if __name__ == "__main__":
    program, model, path, words = sys.argv[1:]
    processor = AutoProcessor.from_pretrained(model, clean_up_tokenization_spaces=False)
    given = question(processor, ImageOps.exif_transpose(Image.open(path)).convert("RGB"), words)
    tokens = answer(load_runner(program, model, MultimodalRunner), processor, given)
    print(processor.decode(tokens, skip_special_tokens=True).strip())
