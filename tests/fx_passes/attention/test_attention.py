from unittest import mock

import pytest
import torch
from harness import BACKENDS, calls, checked, export, instructions, kinds, pure, xnnpack_nodes
from parameterized import parameterized
from torch.nn.functional import scaled_dot_product_attention as attend

from unclone.backends import Runner, lower
from unclone.backends.xnnpack.forms import attention as pieces
from unclone.fx_passes import RewriteAttention

HEADS, WIDTH = 4, 8


def repeat_heads(t):
    batch, heads, slots, width = t.shape
    return t[:, :, None].expand(batch, heads, 2, slots, width).reshape(batch, -1, slots, width)


def by_idiom(q, k, v, mask=None):
    return attend(q, repeat_heads(k), repeat_heads(v), mask)


def interleaved(q, k, v):
    return attend(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))


def tiled(q, k, v):
    """Not grouped queries: the heads repeat in another order."""
    return attend(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))


def boolean(*shape):
    def make(step):
        mask = torch.rand(shape, generator=torch.Generator().manual_seed(step)) > 0.4
        if step:
            mask[..., step % shape[-2], :] = False
        return mask

    return make


def additive(*shape):
    return lambda step: torch.where(boolean(*shape)(step), calls(shape)[0][0], -torch.inf)


def inputs(batch, rows, slots, shared, mask):
    plain = calls((batch, HEADS, rows, WIDTH), *[(batch, shared, slots, WIDTH)] * 2)
    return [(*qkv, mask(step)) if mask else qkv for step, qkv in enumerate(plain)]


# name, function, batch, query rows, key slots, key heads, mask
CASES = [
    ("plain", attend, 1, 24, 40, 4, None),
    ("scaled", lambda *a: attend(*a, scale=0.7), 2, 24, 40, 4, None),
    ("causal", lambda *a: attend(*a, is_causal=True), 2, 24, 40, 4, None),
    ("boolean", attend, 1, 24, 40, 4, boolean(24, 40)),
    ("padding", attend, 2, 24, 40, 4, boolean(2, 1, 1, 40)),
    ("additive", attend, 1, 24, 40, 4, additive(1, 1, 24, 40)),
    ("additive_per_head", attend, 2, 24, 40, 4, additive(2, 4, 24, 40)),
    ("gqa_causal", lambda *a: attend(*a, is_causal=True, enable_gqa=True), 1, 24, 24, 2, None),
    ("gqa_per_head", lambda *a: attend(*a, enable_gqa=True), 2, 24, 40, 2, additive(4, 24, 40)),
    ("idiom_prefill", by_idiom, 2, 24, 40, 2, boolean(2, 1, 24, 40)),
    ("idiom_decode", by_idiom, 1, 1, 40, 2, boolean(1, 1, 1, 40)),
    ("repeat_interleave", interleaved, 1, 24, 40, 2, None),
]


@parameterized.expand([(case[0], *case[1:]) for case in CASES])
def test_nothing_large_is_copied_outside_the_delegate(
    _, function, batch, rows, slots, shared, mask
):
    all_calls = inputs(batch, rows, slots, shared, mask)
    lowered = checked(pure(function), all_calls)
    scores, keys = 4 * batch * HEADS * rows * slots, all_calls[0][1].nbytes
    one_mask = 4 * batch * rows * slots if mask or "causal" in _ else 0
    assert lowered.report.stats.bytes_copied <= min(one_mask * 1.1, max(scores, keys) / 3)
    assert not {"mul", "bmm", "_softmax", "where", "expand_copy"} & set(instructions(lowered))


@parameterized.expand([(case[0], *case[1:]) for case in CASES[2::3]])
def test_on_portable_kernels(_, function, batch, rows, slots, shared, mask):
    lowered = checked(pure(function), inputs(batch, rows, slots, shared, mask), backend="portable")
    assert "expand_copy" not in instructions(lowered)


def test_tiled_heads_are_not_taken_for_groups():
    lowered = checked(pure(tiled), inputs(1, 24, 40, 2, None), backend="portable")
    assert "repeat" in instructions(lowered)


@parameterized.expand(
    [
        (f"{name}_{backend}", function, masked, backend)
        for backend in BACKENDS
        for name, function, masked in [
            ("causal", lambda *a: attend(*a, is_causal=True, enable_gqa=True), False),
            ("idiom", by_idiom, True),
        ]
    ]
)
def test_dynamic_lengths(_, function, masked, backend):
    rows, slots = (torch.export.Dim(name, min=1, max=32) for name in ("rows", "slots"))
    dynamic = [{2: rows}, {2: slots}, {2: slots}, {2: rows, 3: slots}]
    all_calls = [
        inputs(2, r, s, 2, boolean(2, 1, r, s) if masked else None)[step % 3]
        for step, (r, s) in enumerate([(5, 7), (32, 32), (1, 9), (3, 1)])
    ]
    lowered = checked(pure(function), all_calls, dynamic, backend=backend)
    if backend == "xnnpack":
        assert lowered.report.stats.bytes_copied <= 4 * 2 * 32 * 32


@parameterized.expand(BACKENDS)
def test_a_nan_in_the_mask_spoils_its_row_alone(backend):
    (*qkv, mask), *_ = inputs(1, 6, 8, 4, additive(6, 8))
    mask[2, 3] = torch.nan
    assert attend(*qkv, mask).isnan().any(-1)[0, 0].tolist() == [r == 2 for r in range(6)]
    checked(pure(attend), [(*qkv, mask)], backend=backend)


@parameterized.expand(
    [
        ("exact", attend, torch.float32, {"exact": True}, "bit-exact"),
        ("dropout", lambda *a: attend(*a, dropout_p=0.1), torch.float32, {}, "dropout"),
        (
            "broadcast_batch",
            lambda q, k, v: attend(q, k[:1], v[:1]),
            torch.float32,
            {},
            "broadcast",
        ),
    ]
)
def test_is_left_alone_with_a_reason(_, function, dtype, options, reason):
    qkv = tuple(t.to(dtype) for t in inputs(2, 4, 4, 4, None)[0])
    rewrite = RewriteAttention(**options)
    result = rewrite(export(pure(function), qkv)).exported_program
    assert kinds(result)["scaled_dot_product_attention"] == 1
    assert [reason in decision.reason for decision in rewrite.record] == [True]


@parameterized.expand([(torch.float16,), (torch.bfloat16,)])
def test_half_precision_is_rounded_only_at_the_end(dtype):
    *qkv, mask = inputs(1, 6, 8, 2, boolean(6, 8))[1]
    qkv = [t.to(dtype) for t in qkv]
    program = RewriteAttention()(export(pure(by_idiom), (*qkv, mask))).exported_program
    assert "scaled_dot_product_attention" not in kinds(program)
    exact = by_idiom(*(t.double() for t in qkv), mask)
    rounding = torch.finfo(dtype).eps / 2
    result = program.module()(*qkv, mask)
    assert result.dtype == dtype
    torch.testing.assert_close(result.double(), exact, rtol=rounding, atol=1e-6)


def padding(slots):
    return (torch.arange(slots) % 3 != 1)[None]


@parameterized.expand(
    [
        ("plain", "xnnpack", attend, None),
        ("padding", "xnnpack", attend, padding),
        ("causal", "portable", lambda *a: attend(*a, is_causal=True), None),
        ("additive", "portable", attend, lambda slots: padding(slots).float().log()),
    ]
)
def test_no_keys_give_zeros(_, backend, function, mask):
    slots = torch.export.Dim("slots", min=0, max=9)
    all_calls = [
        (*inputs(1, 3, count, HEADS, None)[0], *([mask(count)] if mask else []))
        for count in (5, 0, 2)
    ]
    assert not function(*all_calls[1]).any()
    checked(pure(function), all_calls, [{}, {2: slots}, {2: slots}, {1: slots}], backend=backend)


@parameterized.expand([("at_least_one", 1, False), ("as_many_as_queries", 0, True)])
def test_keys_are_padded_only_if_there_may_be_none(_, least, shared):
    slots = torch.export.Dim("slots", min=least, max=9)
    dynamic = [{2: slots} if shared else {}, {2: slots}, {2: slots}]
    program = export(pure(attend), inputs(1, 5, 5, HEADS, None)[0], dynamic)
    assert "constant_pad_nd" not in kinds(RewriteAttention()(program).exported_program)


def test_a_nan_in_a_masked_out_key_reaches_the_other_rows():
    """As docs/internals/passes.md says."""
    (query, key, value), *_ = inputs(1, 4, 4, HEADS, None)
    key[:, :, 3] = torch.nan
    causal = pure(lambda *a: attend(*a, is_causal=True))
    runner = Runner(lower(export(causal, (query, key, value)), backend="portable"))
    assert runner(query, key, value).isnan().all()


@parameterized.expand([("same", -9.0, 1), ("different", -8.0, 2)])
def test_layers_that_compute_the_same_mask_share_it(_, second_fill, count):
    def layers(x, bias):
        for fill in (-9.0, second_fill):
            mask = torch.where(bias > 0, bias, torch.tensor(fill))
            x = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)
        return x

    lowered = checked(pure(layers), calls((1, 2, 5, 4), (5, 5)))
    assert instructions(lowered).count("where") == count


def softmaxes(lowered):
    return sum(nodes.count("XNNSoftmax") for nodes in xnnpack_nodes(lowered))


IN_PIECES = {"causal": 16, "padding": 16, "additive": 8, "gqa_per_head": 12, "idiom_prefill": 12}


@parameterized.expand([case for case in CASES if case[0] in IN_PIECES])
@pytest.mark.long
def test_large_scores_go_by_batch_head_and_query(name, function, batch, rows, slots, shared, mask):
    with mock.patch.multiple(pieces, MOST_SCORES=20 * slots, FEWEST_ROWS=1):
        lowered = checked(pure(function), inputs(batch, rows, slots, shared, mask))
    assert softmaxes(lowered) == IN_PIECES[name]


def test_the_number_of_pieces_has_a_cap():
    with mock.patch.multiple(pieces, MOST_SCORES=1, FEWEST_ROWS=1, MOST_PIECES=4):
        lowered = checked(pure(attend), calls(*[(1, 2, 12, 2)] * 3, count=2))
    assert softmaxes(lowered) == 4


@parameterized.expand(
    [
        ("large", 1100, None, "xnnpack", 2),
        ("small", 1000, None, "xnnpack", 1),
        ("dynamic", 1100, [{2: torch.export.Dim("rows", min=32, max=1100)}], "xnnpack", 1),
        ("portable", 1100, None, "portable", 1),
    ]
)
def test_which_attention_is_cut(_, tokens, dynamic, backend, pieces):
    program = export(pure(attend), calls(*[(1, HEADS, tokens, 2)] * 3, count=1)[0], dynamic)
    lowered = lower(program, backend=backend)
    assert softmaxes(lowered) + instructions(lowered).count("_softmax") == pieces
