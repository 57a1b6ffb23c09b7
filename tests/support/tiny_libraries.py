"""Tiny hub models with their tokenizers and processors, saved in the folder `model`."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

FOLDER = "model"
SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
WORDS = [*SPECIAL.values(), *"a red green cat dog sits runs query : the and".split()]
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.4,
}
TEXT = {**SIZES, "vocab_size": len(WORDS), "pad_token_id": 0}


def saved(architecture, **config):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**config)).eval().requires_grad_(False)
    model.save_pretrained(FOLDER)
    return model


def edit_settings(file, **changes):
    path = Path(FOLDER, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tokenizer(words=WORDS, **settings):
    """It tells upper from lower case, and gives segments."""
    own = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    own.pre_tokenizer = pre_tokenizers.Whitespace()
    own.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, model_input_names=names, **SPECIAL, **settings
    )
    made.save_pretrained(FOLDER)
    return transformers.AutoTokenizer.from_pretrained(FOLDER)


def classifier(length=160):
    model = saved("BertForSequenceClassification", **TEXT, max_position_embeddings=200)
    return model, tokenizer(model_max_length=length)


def sentence_model(**settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    saved("BertModel", **TEXT, max_position_embeddings=40)
    tokenizer()
    steps = [modules.Transformer(FOLDER, max_seq_length=24), modules.Pooling(16, "mean")]
    SentenceTransformer(modules=steps, device="cpu", **settings).save(FOLDER)
    return SentenceTransformer(FOLDER, device="cpu"), tokenizer(model_max_length=24)


def timm_model():
    import timm

    torch.manual_seed(0)
    pixels = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "std": (0.5, 0.6, 0.7)}
    model = timm.create_model("test_resnet", num_classes=5, pretrained_cfg_overlay=pixels).eval()
    timm.models.save_for_hf(model, FOLDER, safe_serialization=True)
    return model.requires_grad_(False)


def dinov2():
    """As the real one, it was trained on larger images than its processor gives."""
    model = saved("Dinov2Model", **SIZES, image_size=32, patch_size=4)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size=16)
    processor.save_pretrained(FOLDER)
    return model, processor


def resnet_for_blue_green_red():
    model = saved("ResNetForImageClassification", embedding_size=8, hidden_sizes=[16], depths=[1])
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor.save_pretrained(FOLDER)
    return model


def detr():
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    layers = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = {"backbone_config": backbone, "num_queries": 3, "d_model": 16, "init_std": 0.3}
    model = saved("DetrForObjectDetection", **config, **layers)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})
    processor.save_pretrained(FOLDER)
    return model, processor


def phi3():
    """Its rotations change at 100 tokens, which is more than the short trial has."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    lengths = {"max_position_embeddings": 128, "original_max_position_embeddings": 100}
    tokens = {"bos_token_id": 2, "eos_token_id": 3}
    config = TEXT | {"num_hidden_layers": 2}
    return saved("Phi3ForCausalLM", **config, **lengths, **tokens, rope_parameters=rope)


def lfm2():
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    return saved(
        "Lfm2ForCausalLM", **TEXT | layers, num_key_value_heads=2, max_position_embeddings=16
    )


def llama_with_fewer_logits_than_tokens():
    model = saved("LlamaForCausalLM", **TEXT, max_position_embeddings=16)
    return model, tokenizer([*WORDS, "one", "two", "three"])


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = saved("T5ForConditionalGeneration", **sizes, vocab_size=len(WORDS), eos_token_id=3)
    return model, tokenizer(model_max_length=24)


def whisper(timestamps=0, **generation):
    """Tokens from 40 on are special, as those from 50,257 on are in the real one."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    layers = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    tokens = {"pad_token_id": 40, "bos_token_id": 40, "eos_token_id": 40}
    tokens["decoder_start_token_id"] = 41
    lengths = {
        "max_source_positions": 50,
        "max_target_positions": 16,
        "vocab_size": 48 + timestamps,
    }
    model = saved(
        "WhisperForConditionalGeneration", d_model=16, init_std=0.5, **layers, **tokens, **lengths
    )
    rules = {
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": 42, "<|fr|>": 43, "<|de|>": 44},
        "task_to_id": {"translate": 45, "transcribe": 46},
        "no_timestamps_token_id": 47,
        "forced_decoder_ids": [[1, None], [2, 46]],
        "suppress_tokens": [*range(0, 40, 2), *range(41, 47)],
        "begin_suppress_tokens": [*range(1, 20, 2), 40],
    }
    settings = {key: value for key, value in (rules | generation).items() if value is not None}
    Path(FOLDER, "generation_config.json").write_text(json.dumps(tokens | settings))
    (extractor := transformers.WhisperFeatureExtractor(chunk_length=1)).save_pretrained(FOLDER)
    return type(model).from_pretrained(FOLDER).requires_grad_(False), extractor
