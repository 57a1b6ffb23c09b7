"""`hf:` models against transformers: cases of the sweep, and that the check can fail."""

import copy
import re
from unittest import mock

import pytest
import torch
from parameterized import parameterized
from torch import nn

from unclone.fx_passes.core.errors import UncloneError

pytest.importorskip("transformers")

import transformers
from hub_cases import GENERATION, REFUSED, RIGHT, SPEECH, TRANSLATION, HubCase, build, judge

from unclone.backends.lowering import expert_loops
from unclone.backends.quantization.layers import LINEAR, Layer
from unclone.backends.quantization.rounding import Precision, round_weight
from unclone.backends.quantization.watching import with_rounded_weights
from unclone.scripts.huggingface.export import HubModel
from unclone.scripts.huggingface.kinds import decoders
from unclone.scripts.huggingface.options import HuggingFaceOptions

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]


class TestArchitectures:
    @parameterized.expand(
        [
            ("gpt_neo", GENERATION, None),
            ("bigbird_pegasus", TRANSLATION, None),
            ("mamba2", GENERATION, "8w"),
            # It makes a mask as long as the text, and does not read it.
            ("opt", GENERATION, None),
            # It pools its frames, and comes by their number in two ways.
            ("sew-d", SPEECH, None),
        ]
    )
    @pytest.mark.long
    def test_the_file_is_right(self, model_type, task, qlinear):
        case = HubCase(model_type, task, qlinear, backend="portable", slots=16)
        assert judge(case) == (RIGHT, "")

    @parameterized.expand([("qwen3_moe", "8da8w"), ("gpt_oss", "8w"), ("mixtral", None)])
    @pytest.mark.long
    def test_a_mixture_of_experts_is_right(self, model_type, qlinear):
        with mock.patch.object(expert_loops, "_product", wraps=expert_loops._product) as routing:
            assert judge(HubCase(model_type, GENERATION, qlinear, slots=16)) == (RIGHT, "")
        assert routing.call_count >= 2

    @parameterized.expand(
        [
            ("bamba", GENERATION),
            ("gemma2", GENERATION),
            ("roberta", GENERATION),
            ("mamba", GENERATION),
            ("qwen2_moe", GENERATION),
            ("t5", TRANSLATION),
        ]
    )
    def test_the_wrapper_is_right(self, *case):
        assert judge(HubCase(*case), lowers=False) == (RIGHT, "")

    @parameterized.expand(
        [
            ("led", TRANSLATION, "no mask for a single token"),
            ("recurrent_gemma", GENERATION, "state in its layers"),
            ("xlm", GENERATION, "the whole text"),
            ("minimax", GENERATION, "cache of its own"),
            ("higgs_audio_v2", "text-to-speech", "another way than VITS"),
            ("vit_mae", "feature-extraction", "random results"),
        ]
    )
    def test_refused_by_name(self, model_type, task, reason):
        status, message = judge(HubCase(model_type, task))
        assert status == REFUSED and reason in message


def test_a_fault_in_the_wrapper_stops_the_command(unclone, monkeypatch):
    monkeypatch.setattr(decoders, "main_result", lambda outputs: outputs.logits * 1.1)
    sizes = {"hidden_size": 32, "num_hidden_layers": 0, "vocab_size": 50}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained("model")
    message = unclone.fails("lower", "hf:model", "-o", "out.pte", "--disable_dynamic_shapes")
    assert "this llama model does not match transformers' own forward" in message


def test_quantization_hides_no_small_fault_in_the_wrapper(unclone, monkeypatch):
    monkeypatch.setattr(decoders, "main_result", lambda outputs: outputs.logits * 1.01)
    build(HubCase("llama", GENERATION)).save_pretrained("model")
    flags = "--max_seq_len 16 --qlinear 8da8w --backend xnnpack".split()
    message = unclone.fails("lower", "hf:model", "-o", "out.pte", *flags)
    assert re.search(r"off by 1\.\d% of the values' spread", message)


def rounded_weights(model, scheme):
    precision = Precision(int(scheme[-2]), is_dynamic=scheme.startswith("8da"))
    linears = [Layer(LINEAR, one.weight) for one in model.modules() if isinstance(one, nn.Linear)]
    return {layer: round_weight(layer.weight, precision, None) for layer in linears}


def checker(model_type, task, qlinear=None, **flags):
    """Checks the wrapper, after passing each of its results through a function."""
    options = HuggingFaceOptions(**flags)
    model = build(HubCase(model_type, task)).to(getattr(torch, options.dtype or "float32"))
    original, rounded = copy.deepcopy(model), rounded_weights(model, qlinear) if qlinear else {}
    hub = HubModel(model, task, options)
    wrapped, expectation = hub.wrapped, hub.expectation()
    if rounded:
        expectation = expectation.with_rounded(original, rounded)

    def check(change):
        def run(method, *inputs):
            with with_rounded_weights(rounded):
                result = wrapped.run(method, *inputs)
            return result if method == "encoder" else change(result, inputs)

        return expectation.check(run)

    return check


FAULTS = {
    "zeros": lambda result, _: torch.zeros_like(result),
    "nan": lambda result, _: result * torch.nan,
    "reversed": lambda result, _: result.flip(-1),
    "halved": lambda result, _: result / 2,
}


class TestTheCheckCanFail:
    @parameterized.expand(
        [
            ("llama", GENERATION, {"max_seq_len": 32}),
            ("llama", GENERATION, {"max_seq_len": 32, "dtype": "float16"}),
            ("llama", GENERATION, {"max_seq_len": 32, "qlinear": "8da4w"}),
            ("whisper", SPEECH, {"max_seq_len": 4, "qlinear": "8w"}),
            ("wav2vec2", SPEECH, {"max_seq_len": 2000}),
            ("bert", "text-classification", {"qlinear": "8da8w"}),
            ("vit", "image-classification", {"qlinear": "8da4w"}),
        ]
    )
    def test_each_kind_of_model(self, model_type, task, flags):
        check = checker(model_type, task, **flags)
        findings = check(lambda result, _: result)
        assert "Matches transformers' own forward" in findings[0]
        assert ("same rounded weights" in findings[0]) == ("qlinear" in flags)
        for fault in FAULTS.values():
            with pytest.raises(UncloneError, match=f"this {model_type} model does not match"):
                check(fault)

    @parameterized.expand([(None,), ("8da4w",)])
    def test_on_one_late_step(self, qlinear):
        def spoil(result, inputs):
            return result.flip(-1) if inputs[1][0] == 31 else result

        with pytest.raises(UncloneError, match="a text of 32 tokens"):
            checker("llama", GENERATION, max_seq_len=32, qlinear=qlinear)(spoil)
