import itertools

import pytest
import torch
from harness import BACKENDS, CL, assert_matches_everywhere, calls, checked, pure
from parameterized import parameterized

from unclone.backends import Runner, UncloneError, lower, pte

pytestmark = pytest.mark.version_independent


def laid_out(shape, arrange):
    return [(arrange(x),) for (x,) in calls(shape)]


def transposed():
    return laid_out((4, 3), torch.t)


def nhwc():
    return laid_out((1, 2, 3, 2), lambda x: x.contiguous(memory_format=CL))


def lowered_as_given(function, all_calls, **options):
    """Copying the example, as `checked` does, would pack it."""
    lowered = lower(torch.export.export(pure(function), all_calls[0]), **options)
    assert_matches_everywhere(lowered, pure(function), all_calls)
    return lowered


@parameterized.expand(
    [
        (f"{name}_{backend}", function, all_calls, backend)
        for backend, table in zip(
            BACKENDS,
            [
                [
                    ("viewed", lambda x: x.t().view(-1).sin(), transposed()),
                    ("mutated", lambda x: x.add_(1)[1:] * 2, transposed()),
                    ("returned", lambda x: (x, x.clone()), transposed()),
                ],
                [
                    ("sliced", lambda x: x.softmax(-1), laid_out((4, 9), lambda x: x[1:, ::2])),
                    ("expanded", lambda x: x * x, laid_out((4,), lambda x: x.expand(3, 4))),
                    ("permuted", torch.relu, laid_out((2, 3, 4), lambda x: x.permute(2, 0, 1))),
                ],
            ],
            strict=True,
        )
        for name, function, all_calls in table
    ]
)
def test_an_example_with_unusual_strides_becomes_a_contiguous_input(
    _, function, all_calls, backend
):
    method = pte.read_program(lowered_as_given(function, all_calls, backend=backend).buffer)
    forward = method.methods["forward"]
    order = forward.tensor(forward.inputs[0]).dim_order
    assert order == tuple(sorted(order))


def test_a_channels_last_input_stays_so():
    forward = pte.read_program(checked(pure(torch.relu), nhwc()).buffer).methods["forward"]
    assert forward.tensor(forward.inputs[0]).dim_order == (0, 2, 3, 1)


def window(x, offset=None):
    return x.as_strided((2, 3), (1, 2), offset)


@parameterized.expand(
    [
        ("transposed_input", window, transposed()),
        ("transposed_result", lambda x: window(x.t() * 2), calls((4, 3))),
        ("through_a_slice", lambda x: window(x.sin()[1:, :1]), calls((4, 3))),
        ("before_its_operand", lambda x: window(x.sin()[2:], 1), calls((4, 3))),
        ("channels_last_result", lambda x: window(x.relu(), 2) * 2, nhwc()),
        ("clone_of_a_slice", lambda x: window(x[1:].clone(), 1), calls((4, 3))),
    ]
)
def test_as_strided_counts_in_eagers_memory(_, function, all_calls):
    lowered_as_given(function, all_calls)


def test_as_strided_into_the_gaps_of_an_input_is_refused():
    with pytest.raises(UncloneError, match="as_strided.*contiguous"):
        lower(torch.export.export(pure(window), (torch.ones(4, 8)[:, ::2],)))


@parameterized.expand([((1, 1, 3, 1),), ((2, 1, 3, 1),), ((2, 1, 1, 3),), ((2, 3, 1, 1),)])
def test_a_copy_may_have_sizes_of_one_in_any_order(shape):
    """Their strides are arbitrary, and torch names a dim order by them."""

    def copies(x):
        images = x.clone(memory_format=CL)
        views = [images.permute(order) for order in itertools.permutations(range(4))]
        return [copy for view in views for copy in (view.clone(), view.long())]

    checked(pure(copies), calls(shape))


@parameterized.expand([("column", (2, 1, 4, 1), True), ("image", (2, 3, 4, 1), False)])
def test_only_the_copy_of_a_column_is_made_contiguous(_, shape, is_contiguous):
    model = pure(lambda x: x.clone(memory_format=CL).double())
    result = Runner(checked(model, calls(shape)))(*calls(shape)[0])
    assert (result.stride() == torch.empty(shape).stride()) == is_contiguous
