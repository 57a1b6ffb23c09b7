"""Whisper-tiny from audio features to tokens, beside stock ExecuTorch and transformers."""

from __future__ import annotations

import argparse
import sys
import wave
from collections.abc import Callable
from functools import partial
from typing import Any

from executorch.runtime import Runtime

# isort: split
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from timing import interleaved, print_table, quiet, set_threads
from torch import Tensor, nn
from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, AutoTokenizer, cache_utils

from unclone.backends import lower
from unclone.scripts.huggingface import caches
from unclone.scripts.huggingface.options import HuggingFaceOptions
from unclone.scripts.models.loading import load_model
from unclone.scripts.models.sources import Source

NAME = "openai/whisper-tiny"
_START = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
_MOST_TOKENS = 200

Decode = Callable[[Tensor, Tensor], Tensor]


class _StockEncoder(nn.Module):
    """Stock's best: the encoder returns the cross-attention keys and values to the app."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor) -> list[Tensor]:
        rows = self.model.model.encoder(features).last_hidden_state
        layers = [layer.encoder_attn for layer in self.model.model.decoder.layers]
        projected = [project(rows) for one in layers for project in (one.k_proj, one.v_proj)]
        shape = (1, -1, layers[0].num_heads, layers[0].head_dim)
        return [one.view(shape).transpose(1, 2).contiguous() for one in projected]


class _StockDecoder(nn.Module):
    def __init__(self, model: Any, cross: list[Tensor]) -> None:
        super().__init__()
        self.model = model
        own = caches.empty_cache(model.config, model.config.max_target_positions)
        self._call(torch.zeros(1, 1, dtype=torch.int64), own, cross)
        self.cache = caches.CacheBuffers(own)

    def _call(self, token: Tensor, own: Any, cross: list[Tensor]) -> Tensor:
        cache: Any = cache_utils.EncoderDecoderCache(own, cache_utils.DynamicCache())
        for index, pair in enumerate(zip(cross[::2], cross[1::2], strict=True)):
            cache.cross_attention_cache.layers.append(layer := cache_utils.DynamicLayer())
            (layer.keys, layer.values), cache.is_updated[index] = pair, True
        given = {"decoder_input_ids": token, caches.cache_argument(self.model): cache}
        return self.model(encoder_outputs=(cross[0],), use_cache=True, **given).logits

    def forward(self, token: Tensor, cache_position: Tensor, *cross: Tensor) -> Tensor:
        return self._call(token, self.cache.at(cache_position[0]), list(cross))


def _stock(model: Any, features: Tensor) -> bytes:
    encoder = _StockEncoder(model)
    cross = encoder(features)
    step = (torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64), *cross)
    programs = {
        "encoder": torch.export.export(encoder, (features,)),
        "text_decoder": torch.export.export(_StockDecoder(model, cross), step),
    }
    planner = MemoryPlanningPass(alloc_graph_input=False)
    config = ExecutorchBackendConfig(memory_planning_pass=planner, run_reinplace_pass=True)
    edge = to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()])
    return edge.to_executorch(config).buffer


def _greedy(step: Decode, start: list[int], end: int) -> list[int]:
    tokens = list(start)
    for position in range(_MOST_TOKENS):
        logits = step(torch.tensor([[tokens[position]]]), torch.tensor([position]))
        if position + 1 == len(tokens):
            # torch's would wake its own threads, which then spin beside the runtime's.
            tokens.append(int(logits.numpy()[0, -1].argmax()))
        if tokens[-1] == end:
            break
    return tokens


def _ours_for(program: Any, features: Tensor) -> Decode:
    (rows,) = program.load_method("encoder").execute([features])
    decoder = program.load_method("text_decoder")
    return lambda token, position: decoder.execute([token, rows, position])[0]


def _stock_for(program: Any, features: Tensor) -> Decode:
    cross = program.load_method("encoder").execute([features])
    decoder = program.load_method("text_decoder")
    return lambda token, position: decoder.execute([token, position, *cross])[0]


def _eager_for(model: Any, features: Tensor) -> Decode:
    encoded = model.get_encoder()(features)
    cache = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
    given = {"encoder_outputs": encoded, "use_cache": True, caches.cache_argument(model): cache}
    return lambda token, _: model(decoder_input_ids=token, **given).logits


def _features(path: str) -> Tensor:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth()) != (1, 2):
            sys.exit(f"{path} is not 16-bit mono.")
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)
        rate = file.getframerate()
    extract = AutoFeatureExtractor.from_pretrained(NAME)
    return extract(samples / 2**15, sampling_rate=rate, return_tensors="pt").input_features


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", help="a WAV file of English speech: 16 kHz, 16 bits, mono")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    quiet()
    set_threads(2)
    features, tokenizer = _features(options.sound), AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForSpeechSeq2Seq.from_pretrained(NAME, dtype=torch.float32).eval()
    exported = load_model(Source("hf", NAME), HuggingFaceOptions(), lambda _: None, verified=False)
    ours = lower(exported.programs, backend_config=exported.backend_config).buffer
    theirs = _stock(model.requires_grad_(False), features)
    contenders = {
        "unclone": partial(_ours_for, Runtime.get().load_program(ours)),
        "stock": partial(_stock_for, Runtime.get().load_program(theirs)),
        "transformers": partial(_eager_for, model),
    }
    start = [tokenizer.get_vocab()[token] for token in _START]

    def transcribe(begin: Callable[[Tensor], Decode], _: int = 0) -> list[int]:
        return _greedy(begin(features), start, tokenizer.eos_token_id)

    texts = {name: transcribe(begin) for name, begin in contenders.items()}
    if texts["unclone"] != texts["transformers"]:
        sys.exit(f"The tokens differ from transformers': {texts}")
    print(f"{len(texts['unclone'])} tokens:{tokenizer.decode(texts['unclone'][len(start) : -1])}")
    timed = {name: partial(transcribe, begin) for name, begin in contenders.items()}
    seconds = interleaved(timed, options.rounds)
    print_table(
        [
            {"": name, "ms": f"{taken * 1e3:.0f}", "over stock": f"{seconds['stock'] / taken:.2f}×"}
            for name, taken in seconds.items()
        ]
    )


if __name__ == "__main__":
    main()
