"""The family of processors decides which forms pay."""

import pytest
from harness import calls, checked, export, xnnpack_operators
from parameterized import parameterized
from torch import nn

from unclone.backends import UncloneError, export_recipe, lower


@parameterized.expand([("arm", [2]), ("x86", [1])])
def test_wide_patches_become_a_product_only_on_x86(processor, kernel_heights):
    lowered = checked(nn.Conv2d(64, 32, 2, 2).eval(), calls((1, 64, 32, 32)), processor=processor)
    layers = [one for one in xnnpack_operators(lowered) if one.kind == "Conv2d"]
    assert [layer.settings["kernel_height"] for layer in layers] == kernel_heights


@parameterized.expand(
    [
        ("unknown", {"processor": "riscv"}, "Unknown processor 'riscv'. Use arm or x86"),
        ("no_effect", {"processor": "x86", "backend": "portable"}, "only XNNPACK's forms"),
    ]
)
def test_a_processor_that_cannot_be_used_is_refused(_, options, message):
    with pytest.raises(UncloneError, match=message):
        lower(export(nn.ReLU(), calls((2,))[0]), **options)
    with pytest.raises(UncloneError, match=message):
        export_recipe(**options)
