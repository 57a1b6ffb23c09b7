"""Whisper's timestamps and long recordings, on a tiny model whose window is one second."""

import random
import runpy
from pathlib import Path

import pytest
import torch
from parameterized import parameterized

from unclone.backends import Runner, UncloneError

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

import tiny_libraries as tiny  # noqa: E402

LOWER = ("lower", "hf:model", "-o", "out.pte", "--backend", "xnnpack")
END, ZERO, TIMES, PROMPT = 40, 48, 51, [41, 43, 46]
segments = runpy.run_path(str(Path(__file__).parents[2] / "docs/transcribe.py"))["segments"]


def scores_of_generate(model, features, text):
    """What `generate` would choose from, after the prompt and after each token of `text`."""
    processors = transformers.generation
    settings, start = model.generation_config, len(PROMPT)
    rules = [
        processors.SuppressTokensAtBeginLogitsProcessor(settings.begin_suppress_tokens, start),
        processors.SuppressTokensLogitsProcessor(settings.suppress_tokens),
        processors.WhisperTimeStampLogitsProcessor(settings, start),
    ]
    tokens = torch.tensor([PROMPT + text])
    logits = model(features, decoder_input_ids=tokens).logits
    steps = range(start, tokens.shape[1] + 1)
    return [transformers.LogitsProcessorList(rules)(tokens[:, :n], logits[:, n - 1]) for n in steps]


def test_the_rules_are_those_of_transformers_for_any_text_and_after_going_back(unclone):
    model, _ = tiny.whisper(TIMES, max_initial_timestamp_index=5)
    assert "Matches transformers' generate" in unclone.succeeds(*LOWER, "--timestamps")
    runner, rng, outcomes = Runner("out.pte"), random.Random(0), set()
    assert runner.run("get_first_timestamp") == ZERO
    features = torch.randn(1, 80, 100, generator=torch.Generator().manual_seed(0))
    encoded = runner.run("encoder", features)

    def step(token, position):
        return runner.run(
            "text_decoder", torch.tensor([[token]]), encoded, torch.tensor([position])
        )

    step(0, 0), step(PROMPT[1], 1)
    for _ in range(40):
        # Each text is written over the last, and need not keep the rules.
        text = [rng.randrange(*rng.choice([(1, END), (ZERO, ZERO + TIMES)])) for _ in range(13)]
        expected = scores_of_generate(model, features, text)
        for position, (token, scores) in enumerate(
            zip([PROMPT[2], *text], expected, strict=True), 2
        ):
            torch.testing.assert_close(step(token, position)[0], scores, rtol=0, atol=1e-3)
            outcomes.add(
                (bool(scores[0, :ZERO].isfinite().any()), bool(scores[0, ZERO:].isfinite().any()))
            )
    assert outcomes >= {(True, True), (True, False), (False, True)}
    # A caller who writes the prompt gets plain logits.
    assert all(step(token, at).isfinite().all() for at, token in enumerate([*PROMPT, ZERO, ZERO]))


def test_recordings_of_any_length_give_the_segments_of_transformers(unclone):
    model, extractor = tiny.whisper(TIMES, max_length=16, max_initial_timestamp_index=5)
    unclone.succeeds(*LOWER, "--recording_seconds", 6)
    runner = Runner("out.pte")
    for count in (1, 9_000, 16_000, 16_001, 16_159, 16_160, 47_777, 96_000):
        noise = torch.randn(count, generator=torch.Generator().manual_seed(count))
        sound = noise * torch.linspace(0.5, 1e-5, count) ** 3
        length = max(count, 16_000)
        given = extractor(sound, sampling_rate=16_000, max_length=length, return_tensors="pt")
        features = given.input_features
        torch.testing.assert_close(runner.run("forward", sound), features, rtol=0, atol=1e-3)
        (expected,) = model.generate(features, return_timestamps=True, return_segments=True)[
            "segments"
        ]
        assert [
            (round(a, 2), round(b, 2), words) for a, b, words in segments(runner, sound, END)
        ] == [
            (
                round(float(one["start"]), 2),
                round(float(one["end"]), 2),
                [t for t in one["tokens"].tolist() if t < ZERO],
            )
            for one in expected
        ]
    with pytest.raises(UncloneError, match="at most"):
        runner.run("forward", torch.zeros(96_001))


class TestTogetherWith:
    @parameterized.expand([("--qlinear=8da8w", "--caller_cache"), ("--dtype=float16",)])
    @pytest.mark.long
    def test_other_flags(self, *flags):
        tiny.whisper(TIMES, max_initial_timestamp_index=5)
        self.unclone.succeeds(*LOWER, "--recording_seconds", 3, *flags)
        found = [*segments(Runner("out.pte"), torch.randn(40_000) / 10, END)]
        times = [time for start, stop, _ in found for time in (start, stop)]
        assert len(found) >= 2 and times == pytest.approx(sorted(times))
