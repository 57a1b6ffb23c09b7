"""With no flags, a file does from raw input what its model's library does, or there is no file."""

import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from arm_host import ArmRunner, why_unavailable
from parameterized import parameterized
from PIL import Image

from unclone.backends import Runner, UncloneError, lower

pytest.importorskip("transformers")

import tiny_libraries as tiny
import transformers
from tiny_architectures import tiny_model

from unclone.scripts.huggingface import Decoder
from unclone.scripts.huggingface.kinds.images import pixel_statistics

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

LOWER = ("lower", "hf:model", "-o", "out.pte")
XNNPACK = ("--backend", "xnnpack")
PROMPTED = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}


def photograph(height, width):
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (height, width, 3), "uint8"))


def close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


class TestTexts:
    def test_an_encoder_takes_all_that_its_tokenizer_gives(self):
        model, tokenizer = tiny.classifier()
        assert self.unclone.succeeds(*LOWER).startswith(
            "Task: text-classification\n"
            "Method forward\n"
            "  input   input_ids       int64[1, up to 160]\n"
            "  input   attention_mask  int64[1, up to 160]\n"
            "  input   token_type_ids  int64[1, up to 160]\n"
            "  output  logits          float32[1, 2]\n"
        )
        for texts in (["a dog"], ["a red cat " * 99, "the dog runs"]):
            given = tokenizer(*texts, truncation=True, return_tensors="pt")
            close(Runner("out.pte")(**given), model(**given).logits)

    @parameterized.expand(
        [
            ((), None, 1e-4),
            (
                ("--prompt", "the dog ", "--disable_dynamic_shapes", "--max_batch_size=3"),
                "the dog ",
                1e-4,
            ),
            (("--prompt", "", "--qlinear", "8da8w", *XNNPACK), "", 0.1),
        ]
    )
    @pytest.mark.long
    def test_sentences_get_their_prompt_and_dimensions(self, flags, prompt, atol):
        model, tokenizer = tiny.sentence_model(truncate_dim=5, **PROMPTED)
        assert "Task: sentence-similarity" in self.unclone.succeeds(*LOWER, *flags)
        runner, texts = Runner("out.pte"), ["", "a red cat sits " * 20, "green dog"]
        settings = {"padding": True, "truncation": True, "return_tensors": "pt"}
        given = tokenizer(texts, max_length=runner.run("get_max_seq_len"), **settings)
        close(runner(**given), model.encode(texts, prompt=prompt, convert_to_tensor=True), atol)

    def test_a_prompt_that_merges_with_the_text_is_refused(self):
        tiny.sentence_model(prompts={"query": "the"}, default_prompt_name="query")
        assert 'Give --prompt ""' in self.unclone.fails(*LOWER)

    def test_robertas_first_two_positions_are_not_for_tokens(self):
        tiny.saved("RobertaModel", **tiny.TEXT | {"pad_token_id": 1}, max_position_embeddings=18)
        assert "16 positions" in self.unclone.fails(*LOWER, "--max_seq_len", 17)

    def test_a_very_long_input_must_be_asked_for(self):
        tiny.saved("BertModel", **tiny.TEXT, max_position_embeddings=2049)
        assert "takes 2,049 tokens" in self.unclone.fails(*LOWER)

    def test_a_damaged_tokenizer_is_not_taken_for_none(self):
        tiny.classifier()
        Path("model/tokenizer.json").write_text("{")
        assert "Cannot load the Tokenizer of model" in self.unclone.fails(*LOWER)

    @parameterized.expand([("--disable_dynamic_shapes",), ("--max_seq_len=24",)])
    @pytest.mark.long
    def test_t5_does_not_attend_to_padding(self, flag):
        model, tokenizer = tiny.t5()
        self.unclone.succeeds(*LOWER, flag, *XNNPACK)
        runner, target = Runner("out.pte"), torch.tensor([[0, 5, 7]])
        for text in ("a red cat " * 7, "dog"):
            padded = tokenizer(text, padding="max_length", return_tensors="pt")
            encoded = runner.run("encoder", **padded)
            steps = [
                runner.run("text_decoder", target[:, [at]], encoded, torch.tensor([at]))
                for at in range(3)
            ]
            source = tokenizer(text, return_tensors="pt").input_ids
            close(torch.cat(steps, 1), model(source, decoder_input_ids=target).logits)


class TestImages:
    def test_a_timm_model_keeps_its_classifier(self):
        import timm

        model = tiny.timm_model()
        assert "Matches timm from a raw image" in self.unclone.succeeds(*LOWER)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        pixels = transform(photograph(50, 70))[None]
        close(Runner("out.pte")(pixel_values=pixels), model(pixels))

    def test_the_size_is_the_processors(self):
        model, processor = tiny.dinov2()
        assert "float32[1, 3, 16, 16]" in self.unclone.succeeds(*LOWER)
        given = processor(photograph(50, 70), return_tensors="pt")
        close(Runner("out.pte")(**given), model(**given).last_hidden_state)

    @pytest.mark.long
    def test_a_detector_takes_every_shape_that_its_processor_gives(self):
        model, processor = tiny.detr()
        assert "float32[1, 3, 33 to 80, 33 to 80]" in self.unclone.succeeds(*LOWER, *XNNPACK)
        runner = Runner("out.pte")
        for sides in ((50, 50), (90, 50), (50, 71), (50, 120)):
            given = processor(photograph(*sides), return_tensors="pt")
            close(runner(**given), ((own := model(**given)).logits, own.pred_boxes))
        given["pixel_mask"][..., -1] = 0
        with pytest.raises(UncloneError, match="pixel_mask would change the result"):
            runner(**given)

    def test_a_processor_without_a_largest_size_is_refused(self):
        tiny.dinov2()
        tiny.edit_settings("preprocessor_config.json", do_center_crop=False)
        assert "Give --image_size" in self.unclone.fails(*LOWER)

    @parameterized.expand(
        [
            ("MobileViTImageProcessor", {}, 0, 1, True),
            ("ViTImageProcessor", {"do_rescale": False, "do_normalize": False}, 0, 1 / 255, False),
            ("ViTImageProcessor", {"image_mean": [0.1, 0.2, 0.3]}, [0.1, 0.2, 0.3], 0.5, False),
            ("timm", {}, [0.1, 0.2, 0.3], [0.5, 0.6, 0.7], False),
        ]
    )
    def test_what_a_processor_does_to_a_pixel(self, kind, settings, mean, spread, flips):
        if kind == "timm":
            tiny.timm_model()
        else:
            tiny.dinov2()
            getattr(transformers, kind)(**settings).save_pretrained("model")
        found = pixel_statistics(transformers.AutoConfig.from_pretrained("model"))
        assert found.get("flip_channels", False) == flips
        np.testing.assert_allclose(found["pixel_mean"], mean, atol=1e-6)
        np.testing.assert_allclose(found["pixel_std"], spread, atol=1e-6)

    @parameterized.expand([("timm",), ("flipped",)])
    @pytest.mark.long
    def test_a_cameras_pixels_give_what_the_processor_and_the_model_do(self, kind):
        model = tiny.timm_model() if kind == "timm" else tiny.resnet_for_blue_green_red()
        processor = transformers.AutoImageProcessor.from_pretrained("model")
        colours = np.random.default_rng(0).integers(0, 256, (12, 3), "uint8")
        pixels = torch.from_numpy(colours)[:, None, None].expand(-1, 32, 32, -1).contiguous()
        Path("photographs").mkdir()
        for number, one in enumerate(pixels):
            Image.fromarray(one.numpy()).save(f"photographs/{number}.png")
        flags = ("--quantize", "int8", "--uint8-image", "--samples", "photographs")
        assert "uint8[1, 32, 32, 3]" in self.unclone(*LOWER, *flags, *XNNPACK).out
        prepared = processor([*map(Image.fromarray, pixels.numpy())], return_tensors="pt")
        expected = getattr(own := model(prepared.pixel_values), "logits", own)
        actual = torch.cat([*map(Runner("out.pte"), pixels.split(1))])
        assert (actual - expected).norm() < 0.2 * (expected - expected.mean(0)).norm()


class TestLanguageModels:
    def test_decoder_forgets_the_last_text_unasked(self):
        model = tiny.saved("LlamaForCausalLM", **tiny.TEXT, tie_word_embeddings=False)
        model.get_input_embeddings().weight[9] = torch.inf
        example = torch.tensor([[4, 5]]), torch.arange(2)
        runner = Runner(lower(torch.export.export(Decoder(model, 8), example), backend="portable"))
        runner(*example)
        assert runner(torch.tensor([[9, 9]]), torch.arange(2, 4)).isnan().all()
        close(runner(*example), model(example[0]).logits)

    def test_long_rope_ends_where_it_would_change(self):
        tiny.phi3()
        assert "Give --max_seq_len 100 or less" in self.unclone.fails(*LOWER, "--max_seq_len", 101)

    @parameterized.expand([((),), (("--caller_cache", "--qlinear", "8da8w", *XNNPACK),)])
    @pytest.mark.long
    def test_a_convolutions_state_goes_only_on_or_back_to_the_start(self, flags):
        model, text = tiny.lfm2(), torch.tensor([[4, 9, 6, 5, 11, 8, 7]])
        self.unclone.succeeds(*LOWER, *flags)
        runner, expected = Runner("out.pte"), model(text).logits

        def check(start, end):
            logits = runner(text[:, start:end].clone(), torch.arange(start, end))
            close(logits, expected[:, start:end], 0.3 if flags else 1e-4)

        check(0, 4)
        for start in (2, 3, 5):
            with pytest.raises(UncloneError, match="runtime failed"):
                check(start, start + 1)
        for span in ((4, 5), (5, 7), (0, 2), (2, 3)):
            check(*span)

    def test_there_is_a_logit_for_each_token_of_the_tokenizer(self):
        model, tokenizer = tiny.llama_with_fewer_logits_than_tokens()
        self.unclone.succeeds(*LOWER)
        runner, given = Runner("out.pte"), tokenizer("a red cat", return_tensors="pt")
        logits, known = runner(**given), model.config.vocab_size
        assert logits.shape[-1] == len(tokenizer) == runner.run("get_vocab_size")
        close(logits[..., :known], model(given.input_ids).logits)
        assert logits[..., known:].isneginf().all()


class TestWhisper:
    @staticmethod
    def as_the_runner_does(runner, sound, count):
        encoded, tokens = runner.run("encoder", runner.run("forward", sound)), [0]
        while len(tokens) <= count and tokens[-1] != 40:
            step = torch.tensor([tokens[-1:]]), encoded, torch.tensor([len(tokens) - 1])
            tokens.append(int(runner.run("text_decoder", *step).argmax()))
        return tokens[1:]

    @pytest.mark.long
    def test_the_runners_loop_writes_what_generate_does(self):
        model, extractor = tiny.whisper()
        self.unclone.succeeds(*LOWER, "--log_mel", *XNNPACK)
        buffer = Path("out.pte").read_bytes()
        for runner in (Runner(buffer), *([] if why_unavailable() else [ArmRunner(buffer)])):
            for sound in (torch.randn(9000) / 9, (torch.arange(16_000) / 3).sin()):
                features = extractor(sound, sampling_rate=16_000, return_tensors="pt")
                once = {"return_dict_in_generate": True, "force_unique_generate_call": True}
                expected = model.generate(**features, max_new_tokens=8, **once).sequences
                assert self.as_the_runner_does(runner, sound, 11) == expected[0, 1:].tolist()
            # With a prompt of the caller's own, the logits are the model's.
            encoded, start = runner.run("encoder", features.input_features), expected[:, :1]
            logits = runner.run("text_decoder", start.clone(), encoded, torch.tensor([0]))
            close(logits, model(**features, decoder_input_ids=start).logits, 1e-3)

    @pytest.mark.long
    def test_quantized_and_with_the_callers_cache(self):
        tiny.whisper()
        flags = ("--qlinear", "8da8w", "--qembedding", "8w", "--caller_cache", "--log_mel")
        self.unclone.succeeds(*LOWER, *flags, *XNNPACK)
        tokens = self.as_the_runner_does(Runner("out.pte"), torch.randn(9000) / 9, 6)
        assert tokens[0] in (42, 43, 44) and tokens[1:3] == [46, 47]
        assert all(token % 2 or token == 40 for token in tokens[3:])


class TestRefusedWithoutATask:
    @parameterized.expand(
        [
            ("qwen3_5", "AutoModelForImageTextToText", "give --task text-generation"),
            ("paligemma", "AutoModelForImageTextToText", "is a vision-language model"),
            ("bert", "AutoModelForMultipleChoice", "has a head that no task of hf: uses"),
        ]
    )
    def test_features_do_not_stand_in_for_the_model(self, model_type, auto_class, cause):
        model = tiny_model(model_type, getattr(transformers, auto_class), fewest_layers=True)
        model.save_pretrained("model")
        assert cause in self.unclone.fails(*LOWER)


class TestLimits:
    @parameterized.expand(
        [
            ("image_size", 4096),
            ("max_seq_len", 2**22),
            ("max_batch_size", 4096),
            ("audio_seconds", 3600),
        ]
    )
    def test_a_flag_past_its_limit_is_refused_before_the_model_is_loaded(self, flag, most):
        Path("model").mkdir()
        Path("model/config.json").write_text("{")
        assert "Cannot load model" in self.unclone.fails(*LOWER, f"--{flag}={most}")
        assert f"the limit is {most:,}." in self.unclone.fails(*LOWER, f"--{flag}={most + 1}")

    @pytest.mark.long
    def test_what_a_model_would_need_is_refused_under_a_cap_on_memory(self):
        huge = {"max_position_embeddings": 2**22, "hidden_size": 16}
        models = {
            "LlamaForCausalLM": tiny.TEXT | huge | {"head_dim": 512, "num_hidden_layers": 2},
            "MistralForCausalLM": tiny.TEXT | huge | {"num_key_value_heads": 2},
            "BertModel": tiny.TEXT | {"max_position_embeddings": 4096},
            "Dinov2Model": tiny.SIZES | {"patch_size": 4},
            "T5ForConditionalGeneration": {
                "d_model": 8,
                "d_ff": 8,
                "num_layers": 1,
                "vocab_size": 9,
            },
        }
        for architecture, config in models.items():
            tiny.saved(architecture, **config)
            Path("model").rename(architecture)
        commands = [
            "LlamaForCausalLM --max_seq_len=4000000 --max_prompt_len=8",
            "MistralForCausalLM --max_seq_len=200000",
            "BertModel --max_seq_len=4096 --max_batch_size=4096",
            "Dinov2Model --image_size=4096",
            "Dinov2Model --image_size=100000",
            "T5ForConditionalGeneration --max_seq_len=1000000",
        ]
        code = (
            "import sys; from unclone.scripts.cli import main\n"
            "for one in sys.argv[1:]: main(['lower', '-o', 'out.pte', *f'hf:{one}'.split()])"
        )

        def cap():
            resource.setrlimit(resource.RLIMIT_DATA, (3 << 30,) * 2)

        command = [sys.executable, "-c", code, *commands]
        errors = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True).stderr
        assert errors.count("and the limit is") == len(commands), errors
        assert not Path("out.pte").exists()
