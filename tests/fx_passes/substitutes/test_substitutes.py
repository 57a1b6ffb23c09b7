"""What takes the place of a library's function during export gives what that function gives."""

import inspect
import operator
import sys

import pytest
import torch
from harness import module
from parameterized import parameterized
from tiny_tasks import detector, vits
from torchvision.ops import batched_nms, nms

from unclone.fx_passes import exportable_libraries
from unclone.fx_passes.substitutes.table import SUBSTITUTES

pytestmark = pytest.mark.slow


@parameterized.expand(["ssdlite", "retinanet", "faster_rcnn"])
def test_an_exported_detector_gives_what_the_untouched_one_does(name):
    """The last images have no detections, and for Faster R-CNN not even a proposal."""
    model, images = (
        detector(name),
        [torch.rand(2, 3, 50, 70) * scale for scale in (1, 0.7, torch.nan)],
    )
    with exportable_libraries():
        program = torch.export.export(model, (list(images[0]),)).module()
    expected = [model(list(pair)) for pair in images]
    assert len(expected[0][0]["boxes"]) > 3 and not len(expected[-1][0]["boxes"])
    torch.testing.assert_close([program(list(pair)) for pair in images], expected)


@parameterized.expand([(1,), (4,), (5,), (6,), (30,)])
def test_vits_says_the_same_with_its_substitutes(length):
    pytest.importorskip("transformers")
    # With this much noise, some values lie beyond the bound of the durations' spline.
    model, tokens = (
        vits(noise_scale_duration=1.5, duration_predictor_tail_bound=2.0),
        torch.arange(length)[None],
    )
    speak = module(lambda self: self.model(tokens).waveform, model=model)
    torch.manual_seed(length)
    expected = speak()
    torch.manual_seed(length)
    with exportable_libraries():
        torch.testing.assert_close(speak(), expected)


def test_each_function_is_swapped_for_all_who_hold_it_and_comes_back_after_an_error():
    pytest.importorskip("transformers.models.vits.modeling_vits")
    found = [operator.attrgetter(name)(sys.modules[home]) for home, name in SUBSTITUTES]
    functions = [batched_nms, *map(inspect.unwrap, found)]
    before = [function.__code__ for function in functions]
    with pytest.raises(ZeroDivisionError), exportable_libraries(), exportable_libraries():
        assert not {function.__code__ for function in functions} & set(before)
        _ = 1 / 0
    assert [function.__code__ for function in functions] == before


def test_a_branch_can_call_a_swapped_function_and_still_can_afterwards():
    def forward(self, corners, scores):
        def best(corners, scores):
            return scores[nms(corners, scores, 0.5)].sum()

        return torch.cond(scores.sum() > 0, best, lambda _, scores: scores.sum(), (corners, scores))

    corners = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2], [5, 5, 6, 6]])
    model, given = module(forward), (corners, torch.tensor([1.0, 2, 4]))
    with exportable_libraries():
        inside = torch.export.export(model, given)
    assert inside.module()(*given) == torch.export.export(model, given).module()(*given) == 6
