"""Any architecture of transformers at a tiny size, made by shrinking its default configuration."""

import contextlib
import copy
import re

import torch
import transformers
from torch import nn

_MOST_PARAMETERS = 30_000_000
VOCABULARY, WIDTH, POSITIONS, WINDOW = 96, 32, 160, 6

_LAYERS = r"(.*_)?(n|num)(_hidden|_encoder|_decoder)?_layers?|(en|de)coder_layers|depth"
# The first pattern that matches a whole number's name gives its value.
_SIZES = {
    r"(?!type_|position_|.*char|entity_).*vocab_size(_per_layer_input)?": VOCABULARY,
    _LAYERS: 2,
    r"(.*_)?(num_key_value|num_kv|kv_n)_heads|multi_query_group_num": 2,
    r"(.*_)?(n|num|attention)_heads?": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|d_kv|d_head|head_size|kv_channels|lora_rank|attention_head_dim)": 16,
    r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|dff|d_inner|n_inner|mlp_dim"
    r"|dim_feedforward|feed_forward_size|ff_dim)": 64,
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|embedding_dim|hidden_dim"
    r"|projection_dim|proj_dim|lru_width|bottleneck_size)"
    r"|dim|d_embed|hidden_size_per_layer_input": WIDTH,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": POSITIONS,
    r"max_source_positions": 12,
    r"sliding_window(_size)?|attention_chunk_size|attention_window_size|local_attention": WINDOW,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|experts_top_k": 2,
    r"(.*_)?(num|n)(_local|_routed)?_experts|zero_expert_num": 4,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(.*_)?(state_size|d_state|chunk_size)": 8,
    r"linear_num_(key|value)_heads": 2,
    r"num_queries": 5,
    r"num_conv_pos_embeddings|num_conv_pos_embedding_groups": 4,
}
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_BLOCKS = r"depths|num_blocks|num_block_repeats|stage_num_blocks|layers_per_block"
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_LATENT = {"qk_head_dim": 16, "head_dim": 8}
_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
_SWIN = {"num_heads": [2] * 4, "num_layers": 4, "embed_dim": 8, "image_size": 64, "window_size": 2}
_DETR = {"backbone_config": {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [8] * 4}}
# What the rules get wrong, and what the default configurations lack.
_OWN = {
    **dict.fromkeys(("axk1", "deepseek_v3", "longcat_flash", "youtu"), _LATENT),
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral", "nemotron"), _HEADS),
    **dict.fromkeys(("swin", "swinv2", "donut-swin", "maskformer-swin"), _SWIN),
    **dict.fromkeys(("conditional_detr", "dab-detr", "deformable_detr", "detr"), _DETR),
    **dict.fromkeys(("wav2vec2-bert", "wav2vec2-conformer"), {"vocab_size": VOCABULARY}),
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cvt": {"depth": [1] * 3, "embed_dim": [8] * 3, "num_heads": [2] * 3, "image_size": 64},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "levit": {"architectures": ["LevitForImageClassification"]},
    "deepseek_v2": _LATENT | {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "luke": {"entity_vocab_size": 8},
    "mamba2": {"num_heads": 4},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "table-transformer": _DETR,
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"n_mamba_heads": 4, "mamba_headdim": 16, "attention_head_dim": 32},
}


def _rotary_sections(rope):
    pairs = int(8 * rope.get("partial_rotary_factor", 1))
    return [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def _shrunk_value(name, value):
    if type(value) is int:
        if re.fullmatch(r".*token_(id|index)|.*_index", name) and value >= VOCABULARY:
            return 1 if "pad" in name else 2
        if re.fullmatch(r"num_nextn_predict_layers|num_kv_shared_layers", name):
            return 0
        sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))
        return min(value, next(sizes, value))
    if isinstance(value, (list, tuple)) and value and all(type(item) is int for item in value):
        if name.endswith("token_id"):
            return 2
        if re.fullmatch(_BLOCKS, name):
            return [min(item, 1) for item in value]
        if name == "conv_dim":
            return [8] * len(value)
    return value


def _two_layers(kinds):
    """One of each of the first two kinds."""
    distinct = [kind for at, kind in enumerate(kinds) if kind not in kinds[:at]]
    return (distinct * 2)[:2]


def _shrunk(config):
    settings = config.to_dict()
    layers = next((settings[n] for n in _LAYER_COUNTS if type(settings.get(n)) is int), None)
    has_stages = "depths" in settings
    for name, value in settings.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = _shrunk(part)
        elif isinstance(value, list) and len(value) == layers > 2 and not has_stages:
            settings[name] = [_shrunk_value(name, item) for item in _two_layers(value)]
        else:
            settings[name] = _shrunk_value(name, value)
    if isinstance(own := settings.get("per_layer_config"), dict) and own:
        settings["per_layer_config"] = {}
    if re.search(r"(_vl|glm4v|glm4v_moe|glm_image|glm_ocr)_text", config.model_type):
        rope = settings.get("rope_parameters") or {}
        settings["rope_parameters"] = rope | {"mrope_section": _rotary_sections(rope)}
    if "stage_names" in settings and layers and "depths" not in settings:
        settings |= {"out_features": None, "out_indices": None}
    return settings | _OWN.get(config.model_type, {})


def _kinds(config, auto_class):
    """The kinds of layer that the model has, and its number of parameters."""
    with torch.device("meta"):
        model = auto_class.from_config(config)
    named = set(map(str, getattr(config.get_text_config(), "layer_types", None) or ()))
    return named | set(map(type, model.modules())), sum(p.numel() for p in model.parameters())


def _with_one_layer(settings):
    def value(name, old):
        if isinstance(old, dict):
            return _with_one_layer(old)
        if str(name).endswith("layer_types") and old:
            return old[:1]
        return 1 if re.fullmatch(_LAYERS, str(name)) and old == 2 else old

    return {name: value(name, old) for name, old in settings.items()}


def tiny_model(model_type, auto_class, is_decoder=False, fewest_layers=False):
    """With weights large enough that a wrong position or mask shows in the result.

    It has two layers. With `fewest_layers`, it has one if the second is of the same kind.
    """
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(kind())
    if is_decoder and "is_decoder" in settings:
        settings["is_decoder"] = True
    config = kind.from_dict(copy.deepcopy(settings))
    kinds, count = _kinds(config, auto_class)
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    # Other settings may depend on the number of layers.
    with contextlib.suppress(Exception):
        shorter = kind.from_dict(_with_one_layer(settings))
        if fewest_layers and _kinds(shorter, auto_class)[0] == kinds:
            config = shorter
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for layer in model.modules():
        for name, weight in layer.named_parameters(recurse=False):
            if isinstance(layer, nn.Embedding):
                weight.normal_(0, 0.5)
            elif weight.dim() > 1 and name == "weight":
                weight.normal_(0, weight[0].numel() ** -0.5)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.1)
    return model
