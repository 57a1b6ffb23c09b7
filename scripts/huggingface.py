"""Exports a Hugging Face text encoder, image model or causal language model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from unclone.fx_passes.errors import UncloneError
from unclone.scripts.hf_options import TASKS, HuggingFaceOptions
from unclone.scripts.hf_quantization import quantize
from unclone.scripts.wording import cause

_ENCODER_LENGTH = 128
_CACHE_LENGTH = 1024
_IMAGE_SIZE = 224


@dataclass
class Exported:
    program: ExportedProgram
    # Takes the same arguments as the program; a decoder's cache is still empty.
    module: nn.Module
    constant_methods: dict[str, Any] | None = None


@dataclass
class _Wrapped:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    dynamic_shapes: Any = None
    constant_methods: dict[str, Any] = field(default_factory=dict)


def _main_result(outputs: Any) -> Any:
    if "start_logits" in outputs:
        return outputs.start_logits, outputs.end_logits
    return outputs.logits if "logits" in outputs else outputs[0]


class TextEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return _main_result(
            self.model(input_ids=input_ids, attention_mask=attention_mask, return_dict=True)
        )


class SegmentedTextEncoder(TextEncoder):
    """For heads that read a pair of texts, which give wrong answers without the segment ids."""

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor
    ) -> Any:
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            return_dict=True,
        )
        return _main_result(outputs)


class ImageModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Any:
        return _main_result(self.model(pixel_values=pixel_values, return_dict=True))


class Decoder(nn.Module):
    """Gives logits for tokens at consecutive positions, and keeps their keys and values."""

    def __init__(self, model: Any, cache_length: int) -> None:
        from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

        super().__init__()
        model.generation_config.use_cache = True
        model.generation_config.cache_implementation = "static"
        self.cached = TorchExportableModuleWithStaticCache(model, 1, cache_length)

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        # Export swaps the registered buffers for tracers, but not the cache's own references to
        # them. It would take those for constants, and the cache would not be state.
        layers: Any = self.cached.static_cache.layers
        held = [(layer.keys, layer.values, layer.cumulative_length) for layer in layers]
        try:
            for i, layer in enumerate(layers):
                layer.keys = getattr(self.cached, f"key_cache_{i}")
                layer.values = getattr(self.cached, f"value_cache_{i}")
                layer.cumulative_length = getattr(self.cached, f"cumulative_length_{i}")
            return self.cached(input_ids=input_ids, cache_position=cache_position)
        finally:
            for layer, tensors in zip(layers, held, strict=True):
                layer.keys, layer.values, layer.cumulative_length = tensors


def export_model(
    name: str,
    options: HuggingFaceOptions | None = None,
    *,
    progress: Callable[[str], None] = lambda step: None,
    **config_overrides: Any,
) -> Exported:
    """Export by hub name or folder. `config_overrides` are such as `num_hidden_layers=6`."""
    options = options or HuggingFaceOptions()
    for flag in ("qlinear", "qembedding"):
        if getattr(options, f"{flag}_group_size") is not None and not getattr(options, flag):
            raise UncloneError(f"--{flag}_group_size has no effect without --{flag}. Add that.")
    model, task = _load(name, options, config_overrides)
    if model.main_input_name not in ("input_ids", "pixel_values"):
        raise _unsupported(name, f"takes {model.main_input_name}")
    if options.qlinear or options.qembedding:
        progress("quantizing")
        quantize(model, options)
    progress("exporting")
    try:
        if model.main_input_name == "pixel_values":
            wrapped = _image_model(model, options)
        elif options.image_size:
            raise UncloneError(f"{name} is a text model. Leave --image_size out.")
        elif task == "text-generation":
            wrapped = _decoder(model, options)
        else:
            wrapped = _text_encoder(model, task, options)
        module = wrapped.module.eval()
        with torch.no_grad():
            program = torch.export.export(
                module, wrapped.inputs, dynamic_shapes=wrapped.dynamic_shapes
            )
    except UncloneError:
        raise
    except Exception as error:
        remedy = "Export it in a function of your own, and give FILE.py:NAME."
        if model.main_input_name == "input_ids" and not options.disable_dynamic_shapes:
            remedy = "Try --disable_dynamic_shapes."
        raise UncloneError(f"torch.export failed on {name}: {cause(error)} {remedy}") from error
    return Exported(program, module, wrapped.constant_methods or None)


def _unsupported(name: str, reason: str) -> UncloneError:
    return UncloneError(
        f"{name} {reason}, and hf: covers text encoders, image models and causal language models. "
        "Export it in a function of your own, and give FILE.py:NAME."
    )


def _load(name: str, options: HuggingFaceOptions, overrides: dict[str, Any]) -> tuple[Any, str]:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **overrides)
        if getattr(config, "is_encoder_decoder", False):
            raise _unsupported(name, "is an encoder-decoder model")
        architecture = (config.architectures or [""])[0]
        own = (task for task, (_, endings) in TASKS.items() if architecture.endswith(endings))
        task = options.task or next(own, "feature-extraction")
        model, loading = getattr(transformers, TASKS[task][0]).from_pretrained(
            name,
            config=config,
            dtype=getattr(torch, options.dtype or "float32"),
            trust_remote_code=False,
            output_loading_info=True,
        )
    except UncloneError:
        raise
    except Exception as error:
        raise UncloneError(
            f"Cannot load {name}: {cause(error)} Check the name or the folder's files, and --task."
        ) from error
    # transformers fills missing weights with random ones, and says so only in its log.
    unused = "pooler." if task == "feature-extraction" else None
    if missing := sorted(
        k for k in loading["missing_keys"] if not (unused and k.startswith(unused))
    ):
        raise UncloneError(
            f"{name} has no weights for {', '.join(missing[:3])}, which the task {task} needs. "
            "Choose the --task that it was trained for."
        )
    return model.eval().requires_grad_(False), task


def _length(config: Any, options: HuggingFaceOptions, default: int) -> int:
    most = getattr(config, "max_position_embeddings", None) or float("inf")
    if options.max_seq_len and options.max_seq_len > most:
        raise UncloneError(f"The model has {most} positions. Give --max_seq_len {most} or less.")
    return options.max_seq_len or int(min(default, most))


def _tokens(config: Any, count: int) -> Tensor:
    return torch.randint(config.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))


def _text_encoder(model: Any, task: str, options: HuggingFaceOptions) -> _Wrapped:
    length = _length(model.config, options, _ENCODER_LENGTH)
    model.config.use_cache = False
    positions = torch.arange(length)[None]
    # With some padding, so that verification exercises the mask.
    inputs = [_tokens(model.config, length), (positions < length - length // 8).long()]
    reads_pairs = task in ("text-classification", "question-answering")
    segmented = reads_pairs and getattr(model.config, "type_vocab_size", 0) > 1
    if segmented:
        inputs.append((positions >= length // 2).long())
    shapes = None
    if not options.disable_dynamic_shapes and length > 2:
        shapes = ({1: Dim("tokens", min=1, max=length)},) * len(inputs)
    return _Wrapped(
        (SegmentedTextEncoder if segmented else TextEncoder)(model), tuple(inputs), shapes
    )


def _image_model(model: Any, options: HuggingFaceOptions) -> _Wrapped:
    if options.max_seq_len:
        raise UncloneError("This is an image model. Leave --max_seq_len out.")
    size = options.image_size or getattr(model.config, "image_size", None) or _IMAGE_SIZE
    sides = (size, size) if isinstance(size, int) else tuple(size)
    shape = (1, getattr(model.config, "num_channels", 3), *sides)
    image = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return _Wrapped(ImageModel(model), (image.to(model.dtype),))


def _decoder(model: Any, options: HuggingFaceOptions) -> _Wrapped:
    config = model.config.get_text_config()
    length = _length(config, options, _CACHE_LENGTH)
    dynamic = not options.disable_dynamic_shapes and length > 4
    count, shapes = 1, None
    if dynamic:
        # Export cannot prove its guards for a call that fills the whole cache at once.
        tokens = Dim("tokens", min=1, max=length - 1)
        count, shapes = 3, ({1: tokens}, {0: tokens})
    # What ExecuTorch's LLM runner asks a program.
    ends = model.generation_config.eos_token_id
    facts = {
        "get_max_seq_len": length - dynamic,
        "get_max_context_len": length,
        "get_vocab_size": config.vocab_size,
        "get_bos_id": model.generation_config.bos_token_id,
        "get_eos_ids": ends,
        "use_kv_cache": True,
        "enable_dynamic_shape": dynamic,
    }
    inputs = (_tokens(config, count), torch.arange(count))
    known = {name: value for name, value in facts.items() if value is not None}
    return _Wrapped(Decoder(model, length), inputs, shapes, known)
