"""Attention over a cache reads its filled part only, and is right wherever the position goes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from attention_cases import (
    LOWER_TRIANGLE,
    SLOTS,
    WIDTH,
    attending,
    by_head,
    causal,
    dynamic,
    from_table,
    one_by_one,
    reasons,
    shut_by_infinity,
    steps,
    window,
    with_holes,
)
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig
from harness import assert_matches_everywhere, checked, export, instructions, module
from parameterized import parameterized

from unclone.backends import Runner, lower
from unclone.backends.runtime.loaded_method import CallFailed

pytestmark = pytest.mark.slow


@parameterized.expand([("xnnpack",), ("portable",)])
def test_any_count_of_tokens_at_any_position(backend):
    lowered = checked(attending(causal, start=torch.randn), steps(), dynamic(), backend=backend)
    assert "pages" in reasons(lowered)
    # The filled part is a view. One slice is left, which drops a block's padding.
    assert instructions(lowered).count("slice_copy") <= 3
    assert instructions(lowered).count("empty") == 6


@parameterized.expand([(1,), (8,)])
def test_no_score_is_large_enough_to_open_a_shut_slot(count):
    model = attending(causal, start=lambda shape: torch.full(shape, 1e34))
    given = [(x.abs(), at) for x, at in steps([(0, count), (count, count)])]
    assert "filled part" in reasons(checked(model, given))


@pytest.mark.version_independent
class TestMasks:
    @parameterized.expand([(window,), (by_head,)])
    def test_in_blocks(self, mask):
        assert "filled part" in reasons(
            checked(attending(mask), steps([(0, 70), (100, 70), (5, 70)]))
        )

    @parameterized.expand(
        [(window, True), (shut_by_infinity, True), (from_table, True), (with_holes, False)]
    )
    def test_for_one_token(self, mask, is_proven):
        lowered = checked(attending(mask), one_by_one(), backend="portable")
        assert "filled part" in reasons(lowered)
        # Only a mask that is not understood is computed whole and searched.
        assert (instructions(lowered).count("amax") == 1) == is_proven
        assert len(lowered.buffer) < LOWER_TRIANGLE.numel()


@pytest.mark.version_independent
class TestLayouts:
    @parameterized.expand(
        [
            ("slots first", {"slots_first": True, "start": torch.randn}, True),
            ("another reader", {"also": lambda m: m.keys[0, 1, 64].sum()}, False),
        ]
    )
    def test_pages_only_if_every_use_is_known(self, _, options, is_paged):
        lowered = checked(attending(causal, **options), one_by_one())
        assert "filled part" in reasons(lowered)
        assert ("pages" in reasons(lowered)) == is_paged

    def test_a_cache_that_the_caller_owns_keeps_its_layout(self):
        def forward(m, x, at, keys):
            keys[:, :, at] = x
            return F.scaled_dot_product_attention(x, keys, keys, causal(m, at))

        all_calls = [(*given, torch.randn(1, 4, SLOTS, WIDTH)) for given in one_by_one()]
        lowered = checked(module(forward), all_calls, backend="portable", donate=["keys"])
        assert "filled part" in reasons(lowered) and "pages" not in reasons(lowered)

    def test_methods_that_share_a_cache_agree_on_its_pages(self):
        model, (prompt, token) = attending(causal), steps([(0, 70), (70, 1)])
        programs = {
            name: torch.export.export(model, given) for name, given in (("a", prompt), ("b", token))
        }
        with pytest.warns(match="share_memory_arenas"):
            lowered = lower(programs, backend="portable", share_state=True)
        runner, model = Runner(lowered), copy.deepcopy(model)
        assert "pages" in reasons(lowered)
        torch.testing.assert_close(runner.run("a", *prompt), model(*prompt))
        torch.testing.assert_close(runner.run("b", *token), model(*token))


@pytest.mark.version_independent
def test_half_precision_is_computed_in_single():
    model, all_calls = attending(causal, dtype=torch.float16), one_by_one(torch.float16)
    lowered = lower(export(model, all_calls[0]))
    assert "pages" in reasons(lowered)
    assert_matches_everywhere(lowered, model, all_calls, rtol=2e-3, atol=2e-3)


def test_later_slots_are_not_read_and_one_past_the_end_fails_cleanly():
    model = attending(causal)
    model.keys[:, :, 64:] = torch.nan
    runner = Runner(lower(export(model, one_by_one()[0]), backend="portable"))
    assert runner(*one_by_one()[2]).isfinite().all()
    with pytest.raises(CallFailed):
        runner(*steps([(SLOTS, 1)])[0])


@pytest.mark.version_independent
@parameterized.expand(
    [("exact", {"exact": True}), ("another backend", {"partitioners": [XnnpackPartitioner()]})]
)
def test_sizes_stay_fixed(_, options):
    assert "filled part" not in reasons(checked(attending(causal), one_by_one(), **options))


@pytest.mark.version_independent
def test_weights_for_a_separate_file_are_not_folded_after_paging():
    model = attending(causal, also=lambda m: m.weight.sin())
    model.weight = torch.nn.Parameter(torch.ones(WIDTH), requires_grad=False)
    config = ExecutorchBackendConfig(external_constants=True)
    lowered = lower(export(model, one_by_one()[0]), backend="portable", backend_config=config)
    assert "pages" in reasons(lowered) and "sin" in instructions(lowered)
