"""A cache in a narrower dtype, and one that keeps only its window."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from attention_cases import SLOTS, attending, by_head, causal, dynamic, one_by_one, steps, window
from executorch.exir import ExecutorchBackendConfig
from harness import (
    BACKENDS,
    assert_matches_everywhere,
    checked,
    decisions,
    export,
    instructions,
    module,
)
from parameterized import parameterized

from unclone.backends import Runner, UncloneError, lower, lower_quantized, lower_verified
from unclone.backends.runtime.loaded_method import CallFailed
from unclone.backends.verify import Mismatch, verify

pytestmark = pytest.mark.slow


def on_the_grid(all_calls, dtype):
    """Calls whose keys and values this dtype holds exactly, so that no error may remain."""

    def exact(x):
        if dtype == "float16":
            return x.half().float()
        scales = x.abs().amax(-1, keepdim=True) / 127
        return (x / scales).round() * scales

    return [(exact(x), *rest) for x, *rest in all_calls]


def stored(lowered):
    return [(cache.dtype, cache.shape[0] * cache.shape[2]) for cache in lowered.report.caches]


def declined(lowered):
    return " ".join(decision.reason for decision in decisions(lowered, "declined"))


class TestDtypes:
    @parameterized.expand([("int8", "xnnpack"), ("int8", "portable"), ("float16", "xnnpack")])
    def test_only_the_rounding_is_lost_for_any_count_of_tokens(self, dtype, backend):
        all_calls = on_the_grid(steps(), dtype)
        lowered = checked(
            attending(causal), all_calls, dynamic(), cache_dtype=dtype, backend=backend
        )
        assert stored(lowered) == [(dtype, SLOTS)] * 2
        # On XNNPACK, no kernel outside it rounds or widens. The one cast is the mask's.
        if backend == "xnnpack":
            assert not {"round", "max", "abs"} & set(instructions(lowered))
            assert instructions(lowered).count("_to_dim_order_copy") == 1

    def test_a_cache_may_have_any_name(self):
        def forward(self, *inputs):
            return getattr(self, "Self-Attention")(*inputs)

        model = module(forward, **{"Self-Attention": attending(causal)})
        lowered = checked(model, on_the_grid(one_by_one(), "int8"), cache_dtype="int8")
        assert stored(lowered) == [("int8", SLOTS)] * 2

    @parameterized.expand([("int8", 0.05), ("float16", 0.003)])
    def test_first_values_are_rounded_and_the_loss_is_reported(self, dtype, most):
        program = export(attending(by_head, start=torch.randn), one_by_one()[0])
        lowered = lower_quantized(program, one_by_one(), cache_dtype=dtype)
        assert most / 100 < lowered.report.loss.error < most / 3
        model = attending(by_head, start=torch.randn)
        model.load_state_dict(program.state_dict)
        assert_matches_everywhere(lowered, model, one_by_one(), rtol=0, atol=most)

    @pytest.mark.version_independent
    def test_verification_still_notices_another_program(self):
        given = one_by_one()[0]
        lowered = lower_verified(export(attending(causal), given), cache_dtype="int8")
        other = attending(causal, also=lambda m: torch.tensor(0.2))
        with pytest.raises(Mismatch):
            verify(lowered, export(other, given))

    def test_a_float16_model_with_rows_of_zeros_and_of_large_values(self):
        sizes = (0, 300, 1e-3, 1, 0, 1)
        model, all_calls = attending(causal, dtype=torch.float16), one_by_one(torch.float16)
        scaled = [(x * size, at) for (x, at), size in zip(all_calls, sizes, strict=True)]
        lowered = lower(export(model, scaled[0]), cache_dtype=torch.int8)
        assert stored(lowered) == [("int8", SLOTS)] * 2
        assert_matches_everywhere(lowered, model, scaled, rtol=0.02, atol=3)

    @pytest.mark.version_independent
    @parameterized.expand(
        [
            ("exact", {}, {"exact": True}, "`exact` keeps attention"),
            ("another reader", {"also": lambda m: m.keys.sum()}, {}, "reads it besides attention"),
            ("as narrow already", {"dtype": torch.float16}, {"cache_dtype": "float16"}, "wider"),
            ("unknown", {}, {"cache_dtype": "int4"}, "Give 'float16' or 'int8'"),
            (
                "visible",
                {},
                {"backend_config": ExecutorchBackendConfig(emit_mutable_buffer_names=True)},
                "the app can see",
            ),
        ]
    )
    def test_it_is_refused_where_it_would_do_nothing(self, _, kind, options, cause):
        given = one_by_one(kind.get("dtype", torch.float32))[0]
        with pytest.raises(UncloneError, match=cause):
            lower(export(attending(causal, **kind), given), **{"cache_dtype": "int8"} | options)

    @pytest.mark.version_independent
    def test_a_cache_that_is_added_to_is_neither_narrowed_nor_rolled(self):
        def forward(m, x, at):
            m.keys.index_put_((at,), x[0].transpose(0, 1), accumulate=True)
            keys = m.keys[None].transpose(1, 2)
            return F.scaled_dot_product_attention(x, keys, keys, window(m, at))

        model = module(forward, keys=torch.zeros(SLOTS, 4, 4))
        with pytest.raises(UncloneError, match="an update adds to it"):
            lower(export(model, one_by_one()[0]), cache_dtype="int8")
        assert "an update adds to it" in declined(checked(model, one_by_one(), rolling_cache=True))


def in_a_row(*counts):
    starts = [sum(counts[:at]) for at in range(len(counts))]
    return list(zip(starts, counts, strict=True))


class TestRolling:
    @parameterized.expand([("xnnpack", None), ("portable", None), ("xnnpack", "int8")])
    @pytest.mark.long
    def test_a_text_longer_than_its_slots_a_step_back_and_a_new_text(self, backend, dtype):
        listed = [*in_a_row(3, 80, 1, 43, 1, 1, 4, 59), (150, 2), (0, 70), (70, 1)]
        all_calls = on_the_grid(steps(listed), "int8")
        options = {"backend": backend, "cache_dtype": dtype, "rolling_cache": True}
        lowered = checked(attending(window), all_calls, dynamic(), **options)
        assert stored(lowered) == [(dtype or "float32", 128)] * 2
        assert "rolling_cache" in [one.kind for one in lowered.report.requirements]

    @parameterized.expand(BACKENDS)
    def test_a_call_fails_exactly_if_it_needs_what_is_gone_and_then_changes_nothing(self, backend):
        rolling, kept = attending(window, start=torch.randn), 64
        # The first layer keeps all its slots, and must not be written by a call that fails either.
        model = module(
            lambda m, x, at: m.rolling(m.whole(x, at), at), whole=attending(causal), rolling=rolling
        )
        runner = Runner(
            lower(export(model, steps([(0, 8)])[0]), rolling_cache=True, backend=backend)
        )
        held, choose, position, outcomes = list(range(kept)), random.Random(0), 0, []
        for call in range(150):
            jump = choose.choice([0] * 8 + [-3, -20, -30, -70, 1, 50, -position])
            start = min(max(position + jump, 0), SLOTS - 7)
            x = torch.randn(1, 4, 8, 4, generator=torch.Generator().manual_seed(call))
            at, after = torch.arange(start, start + 8), list(held)
            for written in range(start, start + 8):
                after[written % kept] = written
            is_held = start + 8 <= SLOTS and set(range(max(start - 39, 0), start + 8)) <= set(after)
            outcomes.append(is_held)
            if is_held:
                torch.testing.assert_close(runner(x, at), model(x, at), rtol=1e-4, atol=1e-4)
                held, position = after, start + 8
            else:
                with pytest.raises(CallFailed):
                    runner(x, at)
        assert 30 < sum(outcomes) < 130

    @pytest.mark.version_independent
    def test_a_method_that_only_reads_is_checked_too(self):
        model = attending(window)
        reader = copy.copy(model)
        reader.__class__ = type("Reader", (type(model),), {"forward": _reading})
        given = steps([(0, 20)])[0]
        programs = {
            "write": torch.export.export(model, given),
            "read": torch.export.export(reader, given),
        }
        runner = Runner(lower(programs, rolling_cache=True, caller_cache=True))
        for given in steps(in_a_row(*[20] * 6)):
            torch.testing.assert_close(runner.run("write", *given), model(*given))
        recent, old = steps([(100, 20), (30, 20)])
        torch.testing.assert_close(runner.run("read", *recent), reader(*recent))
        with pytest.raises(CallFailed, match="rolling cache"):
            runner.run("read", *old)

    @pytest.mark.version_independent
    @parameterized.expand(
        [
            ("not asked", window, 1, False, ""),
            ("no window", causal, 1, True, ""),
            ("many tokens", window, 100, True, "the most tokens in one call fill it"),
        ]
    )
    def test_it_keeps_all_slots(self, _, mask, tokens, asked, reason):
        all_calls = steps([(90, tokens), (0, tokens)])
        lowered = checked(attending(mask), all_calls, rolling_cache=asked, backend="portable")
        assert stored(lowered) == [("float32", SLOTS)] * 2 and reason in declined(lowered)


def _reading(m, x, at):
    return F.scaled_dot_product_attention(x, m.keys, m.values, window(m, at), enable_gqa=True)
