"""Vision-language models of a few channels, saved with their processors."""

import tiny_libraries as tiny
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_TEMPLATE = """{%% for m in messages %%}Q {%% for c in m.content %%}{{ c.text if c.type == 'text'
else '%s' }}{%% endfor %%}{%% endfor %%} A"""
_SPECIAL = ["<end>", "<image>", "<open>", "<close>", "<fake_token_around_image>", "<global-img>"]
_SPECIAL += ["<end_of_utterance>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))]
_LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SIZES["initializer_range"] = 0.2
_VISION = {**_SIZES, "num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
_TEXT = {**_SIZES, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
_TEXT |= {"vocab_size": len(_SPECIAL + _LETTERS), "max_position_embeddings": 256}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def _tokenizer(**named):
    vocabulary = {piece: number for number, piece in enumerate(_SPECIAL + _LETTERS)}
    own = Tokenizer(models.BPE(vocabulary, []))
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = decoders.ByteLevel()
    own.add_special_tokens(_SPECIAL)
    named |= {"image_token": "<image>"}
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<end>")
    return transformers.TokenizersBackend(tokenizer_object=own, extra_special_tokens=named, **ends)


def _saved(architecture, processor, **config):
    model = tiny.saved(architecture, initializer_range=0.2, **config)
    # Gemma's starts as zeros, which would hide the image.
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):
            weight.normal_(0, 0.2)
    model.save_pretrained(tiny.FOLDER)
    processor.save_pretrained(tiny.FOLDER)
    return model, processor


def llama():
    """Their language model alone, whose tokenizer ExecuTorch's runners can read."""
    tiny.saved("LlamaForCausalLM", **_TEXT)
    _tokenizer().save_pretrained(tiny.FOLDER)
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.FOLDER).requires_grad_(False)


def idefics3():
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**sizes), _tokenizer(), 4, _TEMPLATE % "<image>"
    )
    parts = {"vision_config": _VISION, "text_config": {"model_type": "llama", **_TEXT}}
    return _saved(
        "Idefics3ForConditionalGeneration", processor, **parts, image_token_id=1, pad_token_id=0
    )


def gemma3():
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    tokenizer = _tokenizer(boi_token="<open>", eoi_token="<close>")
    processor = transformers.Gemma3Processor(images, tokenizer, _TEMPLATE % "<open>", 16)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    parts = {"vision_config": _VISION, "text_config": _TEXT | layers}
    tokens = {"image_token_index": 1, "boi_token_index": 2, "eoi_token_index": 3}
    return _saved(
        "Gemma3ForConditionalGeneration", processor, **parts, **tokens, mm_tokens_per_image=16
    )


def llava():
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    counting = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(
        images, _tokenizer(), 4, chat_template=_TEMPLATE % "<image>", **counting
    )
    vision = _VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 2}
    parts = {"vision_config": vision, "text_config": {"model_type": "llama", **_TEXT}}
    return _saved("LlavaForConditionalGeneration", processor, **parts, image_token_index=1)
