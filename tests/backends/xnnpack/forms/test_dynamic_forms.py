"""The forms where the batch and another size are both dynamic."""

import torch
from every_form import every_form
from harness import calls, checked, instructions, module, pure, xnnpack_operators
from parameterized import parameterized
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

DELEGATE = "XnnpackBackend"
# One range for both, so that only their places tell them apart.
BATCH, LENGTH = Dim("batch", max=9), Dim("length", max=9)
SIZES = [(3, 5), (9, 2), (1, 9)]


@parameterized.expand(
    [
        ("group_norm", lambda x: F.group_norm(x, 2)),
        ("layer_norm", lambda x: F.layer_norm(x.movedim(1, -1), [8]).movedim(-1, 1)),
        ("flip", lambda x: x.flip(1)),
        ("constant_indices", lambda x: x[..., torch.tensor([2, 1, 0, 1, 2, 3, 4, 5, 4])]),
    ]
)
def test_it_stays_in_the_delegate(_, middle):
    layers = {"first": nn.Conv2d(3, 8, 3, padding=1), "last": nn.Conv2d(8, 4, 1)}
    model = module(lambda self, x: self.last(middle(self.first(x))), **layers)
    given = [calls((batch, 3, height, 6))[0] for batch, height in SIZES]
    with every_form():
        lowered = checked(model, given, [{0: BATCH, 2: LENGTH}])
    assert instructions(lowered) == [DELEGATE]
    assert [one.kind for one in xnnpack_operators(lowered)].count("StaticTranspose") == 2


@parameterized.expand(
    [
        ("nearest", lambda x: F.interpolate(x, scale_factor=2), True),
        ("strided_slice", lambda x: x[:, :, 1::2, ::2], True),
        ("reflection", lambda x: F.pad(x, (2, 1, 1, 2), "reflect"), True),
        ("along_the_batch", lambda x: x.flip(0), False),
        ("along_the_batch_too", lambda x: x.flip(0, 2), False),
    ]
)
def test_a_gather_leaves_a_dynamic_batch_alone(_, gather, fires):
    given = [calls((batch, 2, 6, 6))[0] for batch, _ in SIZES]
    with every_form():
        lowered = checked(pure(lambda x: gather(x.sin()).cos()), given, [{0: BATCH}])
    assert (instructions(lowered) == [DELEGATE]) == fires


def _split(x):
    return x.unflatten(-1, (-1, 4)).transpose(1, 2)


def _encoder(attend):
    def forward(self, x, kept):
        heads = attend(_split(self.queries(x)), _split(self.keys(x)), _split(x[..., :8]), kept)
        return self.norm(x + heads.transpose(1, 2).flatten(2))

    layers = {"queries": nn.Linear(16, 16), "keys": nn.Linear(16, 8), "norm": nn.LayerNorm(16)}
    return module(forward, **layers)


def _padded(q, k, v, kept, first=0):
    rows = (torch.arange(q.shape[2]) >= first)[:, None]
    return F.scaled_dot_product_attention(q, k, v, rows & kept[:, None, None], enable_gqa=True)


def _by_head(q, k, v, kept):
    bias = torch.arange(4.0)[:, None, None] * kept[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)


def _encoded(attend, dtype=torch.float32):
    rows = [calls((batch, length, 16))[0][0] for batch, length in SIZES]
    given = [(x.to(dtype), x[..., 0] > -0.2) for x in rows]
    with every_form():
        return checked(_encoder(attend).to(dtype), given, [{0: BATCH, 1: LENGTH}] * 2)


@parameterized.expand([(torch.float32,), (torch.float16,)])
def test_an_encoder_layer_is_one_call(dtype):
    found = instructions(_encoded(_padded, dtype))
    assert found.count(DELEGATE) == 1 and "bitwise_and" not in found


def test_a_mask_that_closes_some_rows_is_kept_whole():
    assert "bitwise_and" in instructions(_encoded(lambda *given: _padded(*given, first=1)))


def test_a_bias_for_each_head_takes_the_usual_way():
    assert instructions(_encoded(_by_head)).count(DELEGATE) > 1


def test_a_batch_norm_that_would_need_a_reshape_stays_outside():
    given = [calls((batch, 4, length))[0] for batch, length in SIZES[:2]]
    lowered = checked(nn.BatchNorm1d(4).eval(), given, [{0: BATCH, 2: LENGTH}])
    assert DELEGATE not in instructions(lowered)
