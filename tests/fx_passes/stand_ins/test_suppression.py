"""`nms`, which is a loop over blocks of boxes."""

import pytest
import torch
from data_size_cases import boxes
from harness import BACKENDS, checked, export, pure
from parameterized import parameterized
from torch.export import Dim
from torch.utils._pytree import tree_leaves
from torchvision import ops

from unclone.backends import Runner, UncloneError, lower
from unclone.fx_passes import exportable_libraries
from unclone.fx_passes.stand_ins import suppression


def _chain(count):
    """Each box drops the next, if it is kept itself."""
    left = torch.arange(count) * 2.0
    return torch.stack([left, left * 0, left + 5, left * 0 + 5], 1), -left


def _odd(count):
    """Equal scores, and boxes that are equal, empty, inverted, huge or not finite."""
    corners, scores = boxes(count)[0]
    corners[1::7], corners[2::7, 2:] = corners[0], corners[2::7, :2]
    corners[3::7], corners[4::14] = corners[3::7].roll(2, 1), corners[4::14] * 1e18
    corners[5::21, 0], corners[6::21, 2], scores[3] = torch.nan, torch.inf, torch.nan
    return corners, scores.round()


@parameterized.expand(BACKENDS)
@pytest.mark.slow
@pytest.mark.long
def test_suppression_over_several_blocks(backend):
    def forward(corners, scores):
        return ops.nms(corners, scores, 0.3)

    sizes = [boxes(count)[0] for count in (300, 1, 255, 256, 257, 600)]
    dynamic = [{0: Dim("count", min=1, max=600)}] * 2
    checked(pure(forward), [*sizes, _chain(560), _odd(600)], dynamic, backend=backend)


@parameterized.expand(
    [
        ("a_slice", lambda x, kept: x[kept[:7]], 7),
        ("a_slice_of_the_boxes", lambda x, kept: (x[kept][2:9], kept[:4]), 9),
        ("all_too", lambda x, kept: (kept[:7], x[kept]), None),
        ("the_count_too", lambda x, kept: (kept[:7], x * kept.shape[0]), None),
        ("the_last", lambda x, kept: kept[-7:], None),
        ("all_but_the_last", lambda x, kept: kept[:-7], None),
        ("columns", lambda x, kept: x[kept][:, :2], None),
    ]
)
def test_suppression_stops_at_the_rows_that_are_read(_, read, most):
    model = pure(lambda corners, scores: read(corners, ops.nms(corners, scores, 0.3)))
    program = export(model, (given := boxes(40)[0]))
    suppression.stop_at_the_cap(program.graph.nodes)
    (node,) = (node for node in program.graph.nodes if "nms" in str(node.target))
    assert (node.args[4:] or [None])[0] == most
    torch.testing.assert_close(program.graph_module(*given), tuple(tree_leaves(model(*given))))


@pytest.mark.slow
@pytest.mark.long
def test_batched_suppression_after_a_threshold_on_both_sides_of_a_thousand_boxes():
    def forward(corners, scores, classes):
        passed = scores > 0
        return ops.batched_nms(corners[passed], scores[passed], classes[passed], 0.2)[:600]

    # With sides below 0, torchvision's two ways give different results.
    all_calls = [((x - 60) * 0.4, y, torch.arange(1100) % 3) for x, y in boxes(1100)]
    with exportable_libraries():
        program = export(pure(forward), all_calls[0])
    runner = Runner(lower(program))
    for given in all_calls:
        assert (
            runner(*given).tolist() == forward(*given).tolist() == program.module()(*given).tolist()
        )


def test_a_threshold_below_zero_is_refused():
    with pytest.raises(UncloneError, match="threshold of `nms` is -0.5"):
        lower(export(pure(lambda *given: ops.nms(*given, -0.5)), boxes(4)[0]))
