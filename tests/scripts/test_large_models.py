"""The ways of a large language model, tried on tiny ones with the thresholds lowered."""

import json
import os
from importlib import util
from pathlib import Path

import pytest
import torch
from parameterized import parameterized

transformers = pytest.importorskip("transformers")
from hub_cases import HubCase, build  # noqa: E402

from unclone.backends.quantization import calibrating, trust, weights  # noqa: E402
from unclone.backends.quantization.layers import LINEAR, find_layers  # noqa: E402
from unclone.backends.quantization.settings import Quantization  # noqa: E402
from unclone.backends.runtime import runner  # noqa: E402
from unclone.fx_passes.core import lazy_weights  # noqa: E402
from unclone.fx_passes.core.errors import UncloneError  # noqa: E402
from unclone.scripts.commands import quantizing  # noqa: E402
from unclone.scripts.huggingface import checkpoints, kinds, own_texts  # noqa: E402
from unclone.scripts.huggingface.export import HubModel  # noqa: E402
from unclone.scripts.huggingface.options import HuggingFaceOptions  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

LOWER = "lower hf:model -o out.pte --backend xnnpack --report report.json".split()
FOUR_BITS = "--qlinear=8da4w --qembedding=8w --max_seq_len=16".split()
TOKENS = torch.tensor([[5, 9, 4, 11]])


def save(model_type, dtype=torch.bfloat16, **saving):
    model = build(HubCase(model_type, "text-generation"), fewest_layers=True)
    model.generation_config.eos_token_id = [7, 8]
    model.to(dtype).save_pretrained("model", **saving)


def as_if_large(patch):
    patch.setattr(checkpoints, "LEAST_BYTES", 0)
    patch.setattr(lazy_weights, "PIECE_ELEMENTS", 200)
    patch.setattr(runner, "_LARGE_FILE", 0)


def watched(patch, module, name):
    calls, real = [], getattr(module, name)
    patch.setattr(module, name, lambda *args: calls.append(args) or real(*args))
    return calls


def loaded():
    return kinds.load("model", HuggingFaceOptions(), rounds_linears=True)[0]


@parameterized.expand(
    [
        ("llama", torch.bfloat16, {"max_shard_size": "10KB"}),
        # Its weights are stored by inputs, and its keys are renamed.
        ("gpt2", torch.float32, {}),
        # It makes a buffer in the dtype that it is loaded in.
        ("gemma3_text", torch.float16, {}),
    ]
)
def test_left_in_its_checkpoint_it_is_the_model_that_transformers_loads(model_type, dtype, saving):
    save(model_type, dtype, **saving)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        as_if_large(patch)
        ours = loaded()
        assert isinstance(ours.get_input_embeddings().weight, lazy_weights.LazyWeight)
        torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits)
    assert ours.generation_config.eos_token_id == [7, 8] and ours.config.name_or_path == "model"


def test_a_small_model_is_loaded_whole():
    save("llama")
    assert {type(one) for one in loaded().parameters()} == {torch.nn.Parameter}


def test_a_checkpoint_that_is_replaced_meanwhile_stops_the_run(monkeypatch):
    save("llama")
    as_if_large(monkeypatch)
    model = loaded()
    os.utime("model/model.safetensors", (0, 0))
    with pytest.raises(UncloneError, match="model.safetensors has changed"):
        model(TOKENS)


@parameterized.expand([("llama",), ("gpt2",)])
def test_layer_by_layer_each_gets_the_moments_of_one_pass(model_type):
    save(model_type)
    hub = HubModel(loaded(), "text-generation", HuggingFaceOptions(max_seq_len=16))
    programs = hub.programs(print)
    work = hub.workload(programs, None, Quantization(qlinear="8w"), print)
    linears = [layer for layer in find_layers(programs) if layer.role == LINEAR]

    def moments(wanted):
        found = {}
        use = lambda layer, seen: found.update({layer: seen._whole_moments()})  # noqa: E731
        calibrating.calibrate(work, work.calibration, linears, wanted, use, print)
        return [found[layer] for layer in wanted]

    in_one_pass = moments(linears)
    with pytest.MonkeyPatch.context() as patch:
        most = max(calibrating._moment_bytes([layer]) for layer in linears)
        patch.setattr(calibrating, "_MOST_MOMENT_BYTES", most)
        patch.setattr(trust, "_BLOCK", 7)
        passes = watched(patch, calibrating, "backward_pass")
        by_layers = moments(linears)
        assert len(passes) == 1 and torch.equal(*moments(linears[3:4]), by_layers[3])
    for actual, expected in zip(by_layers, in_one_pass, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm() > 0


class TestTheCommand:
    def test_it_writes_the_same_file_without_holding_a_float_weight(self, monkeypatch):
        save("llama")
        flags = [*FOUR_BITS, "--no-calibration", "--keep-float=k_proj"]
        written = watched(monkeypatch, own_texts, "written")
        assert "mean little" in self.unclone.succeeds(*LOWER, *flags)
        usual = Path("out.pte").read_bytes()
        as_if_large(monkeypatch)
        widened = watched(monkeypatch, lazy_weights, "pieces")
        assert "Matches the quantized" in self.unclone.succeeds(*LOWER, *flags)
        assert Path("out.pte").read_bytes() == usual and widened and not written

    def test_another_cache_length_writes_and_rounds_nothing_again(self, monkeypatch):
        save("llama")
        as_if_large(monkeypatch)
        monkeypatch.setattr(kinds.decoders, "_SAMPLE_TOKENS", 8)
        monkeypatch.setattr(kinds.decoders, "_WRITTEN_TOKENS", (4, 64))
        work = [
            watched(monkeypatch, *x) for x in ((own_texts, "written"), (weights, "round_weight"))
        ]
        losses, counts = [], []
        for slots in (16, 24):
            self.unclone.succeeds(*LOWER, *FOUR_BITS, f"--max_seq_len={slots}")
            losses.append(json.loads(Path("report.json").read_text())["loss"]["layers"])
            counts.append([*map(len, work)])
        assert counts[0] == counts[1] and all(counts[0]) and losses[0] == losses[1] != []

    def test_it_takes_samples_as_tensors_too(self, monkeypatch):
        save("llama")
        as_if_large(monkeypatch)
        torch.save([(TOKENS + n, torch.arange(4)) for n in range(4)], "samples.pt")
        flags = "--qlinear=8w --max_seq_len=8 --samples=samples.pt --no-verify".split()
        assert "not calibrated on" in self.unclone.succeeds(*LOWER, *flags)

    @parameterized.expand(
        [
            ("--qlinear=8w --keep-float=nowhere", "No layer is called"),
            ("--qlinear=8da4w --qlinear_group_size=7", "do not divide"),
            ("--target-size=1KB", "smallest target size"),
            ("--qlinear=8w --no-calibration --max-error=1", "measured on random input"),
            ("--quantize=int8 --qembedding=8w --no-calibration", "cannot go with"),
            ("--no-calibration", "no effect without"),
        ]
    )
    def test_a_wrong_flag_is_refused_before_any_sample_is_written(self, flags, cause):
        save("llama")
        with pytest.MonkeyPatch.context() as patch:
            work = [watched(patch, *x) for x in ((own_texts, "written"), (weights, "round_weight"))]
            assert cause in self.unclone.fails(*LOWER, "--max_seq_len=8", *flags.split())
        assert work == [[], []]

    @parameterized.expand([("a.png", "pillow-heif"), ("a.wav", "soundfile")])
    def test_so_is_a_missing_reader_before_the_model_is_loaded(self, sample, package):
        Path("samples").mkdir(), Path("samples", sample).touch()
        absent = ("pillow_heif", "soundfile")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(quantizing, "find_spec", lambda x: x not in absent and util.find_spec(x))
            message = self.unclone.fails(
                *LOWER[:1], "hf:a/b", *LOWER[2:], "--qlinear=8w", "--samples=samples"
            )
        assert message.endswith(f"pip install {package}\n")
