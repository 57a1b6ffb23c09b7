"""What is proven from a mask, held against the mask itself. Nothing is lowered here."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from harness import module
from parameterized import parameterized

from unclone.fx_passes import preparation, state
from unclone.fx_passes.core import filled_attention, ops
from unclone.fx_passes.core.record import Record
from unclone.fx_passes.core.rewriter import Options

pytestmark = pytest.mark.version_independent

SLOTS = 128


def rewritten(model, example):
    """The program with our operator and paged caches, and that operator's arguments."""
    program = torch.export.export(model, example)
    methods = {"forward": state.functionalize(program)}
    settings = {"forward": (Record(), Options(expands_attention=True))}
    preparation.rewrite_methods(methods, {"forward": program}, settings, share_state=False)
    preparation.page_state(
        methods, {"forward": Record()}, Options(), preparation.CacheOptions(), {"forward": []}
    )
    graph = methods["forward"].graph
    found = [ops.arguments(node) for node in graph.nodes if ops.kind(node) == filled_attention.KIND]
    return methods["forward"].module(), found


def comparison(draw):
    shift, slot = draw.randint(-20, 20), draw.choice(["slots", "(slots + 3)", "(slots - 2)"])
    sides = draw.choice(
        [(slot, f"at + {shift}"), (f"at - {shift}", slot), (f"at - {slot}", shift), (slot, 64)]
    )
    if draw.random() < 0.1:
        return "(slots % 5 != at % 5)"
    return f"({sides[0]} {draw.choice(['<', '<=', '>', '>='])} {sides[1]})"


def condition(draw, depth=2):
    if not depth or draw.random() < 0.3:
        return comparison(draw)
    one, other = condition(draw, depth - 1), condition(draw, depth - 1)
    return draw.choice(
        [f"({one} & {other})", f"({one} & {other})", f"~({one} | {other})", f"~{one}"]
    )


def mask_source(draw):
    flags = f"({condition(draw)} & (slots <= at + 30))"
    as_bias = f"torch.zeros(3, SLOTS).masked_fill(~{flags}, -torch.inf)"
    return draw.choice([flags, flags, f"torch.where({flags}, 0.0, -torch.inf)", as_bias])


def test_generated_masks():
    draw, proven = random.Random(0), 0
    for _ in range(12):
        source = mask_source(draw)

        def forward(m, x, at, source=source):
            m.cache[:, :, at] = x
            names = {
                "slots": torch.arange(SLOTS),
                "at": at[:, None],
                "SLOTS": SLOTS,
                "torch": torch,
            }
            return F.scaled_dot_product_attention(x, m.cache, m.cache, eval(source, names))

        model = module(forward, cache=torch.randn(1, 2, SLOTS, 4))
        positions = [torch.tensor(draw.sample(range(-5, SLOTS), 3)) for _ in range(6)]
        all_calls = [(torch.randn(1, 2, 3, 4), at) for at in positions]
        ours, (arguments,) = rewritten(copy.deepcopy(model), all_calls[0])
        proven += arguments["bias"] is None
        for given in all_calls:
            torch.testing.assert_close(ours(*given), model(*given), msg=source)
    assert 6 <= proven < 12


def sliding_window():
    from transformers import MistralConfig, MistralForCausalLM

    from unclone.scripts.huggingface import Decoder

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 9, "sliding_window": 5}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    decoder = Decoder(MistralForCausalLM(MistralConfig(**sizes, **heads)).eval(), SLOTS)
    return decoder, lambda tokens, at: (tokens, torch.arange(at, at + 4))


def executorch_llama():
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "vocab_size": 9}
    cache = {"use_kv_cache": True, "enable_dynamic_shape": True, "max_context_len": SLOTS}
    model = construct_transformer(ModelArgs(**sizes, **cache, max_seq_len=SLOTS, max_batch_size=1))
    return model.eval(), lambda tokens, at: (tokens, {"input_pos": torch.tensor([at])})


@parameterized.expand([(sliding_window, 5), (executorch_llama, None)])
def test_the_caches_of_other_libraries(build, window):
    model, inputs = build()
    all_calls = [inputs(torch.randint(9, (1, 4)), at) for at in (0, 4, 8, 0, 4)]
    with torch.no_grad():
        ours, (arguments,) = rewritten(copy.deepcopy(model.requires_grad_(False)), all_calls[0])
        for given in all_calls:
            torch.testing.assert_close(ours(*given), model(*given))
    assert arguments["bias"] is None and arguments["keys"].meta["val"].shape[2] == 64
    assert (arguments["first"] is None) == (window is None)
    assert window in (None, arguments["window"])
