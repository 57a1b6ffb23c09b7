import pytest
import torch
from aliasing_cases import CASES
from backend_cases import QUANTIZED
from edge_cases import EDGE_CASES
from harness import BACKENDS, assert_matches_everywhere
from parameterized import parameterized

from unclone.backends import UncloneError, lower
from unclone.fx_passes.core import compat

pytestmark = pytest.mark.slow

REFUSED = {"bitcast_then_mutate": "view_copy.dtype"}


@parameterized.expand(
    [
        (name, backend)
        for name in CASES
        for backend in BACKENDS
        if backend == "xnnpack" or name not in QUANTIZED
    ]
)
def test_case(name, backend):
    make_module, make_inputs, dynamic = CASES[name]
    program = torch.export.export(make_module(), make_inputs(0), dynamic_shapes=dynamic)
    if name in REFUSED:
        with pytest.raises(UncloneError, match=REFUSED[name]):
            lower(program, backend=backend)
        return
    lowered = lower(program, backend=backend)
    assert_matches_everywhere(lowered, make_module(), [make_inputs(step) for step in range(4)])


@parameterized.expand([(name, backend) for name in EDGE_CASES for backend in BACKENDS])
@pytest.mark.long
def test_at_an_unusual_size_or_value(name, backend):
    make_module, make_inputs, dynamic = EDGE_CASES[name]
    program = torch.export.export(make_module(), make_inputs(0), dynamic_shapes=dynamic)
    if name == "bucketize_of_nan" and compat.EXECUTORCH_VERSION.startswith("1.5"):
        with pytest.raises(UncloneError, match="no kernel for aten.bucketize"):
            lower(program, backend=backend)
        return
    lowered = lower(program, backend=backend)
    assert_matches_everywhere(lowered, make_module(), [make_inputs(step) for step in range(4)])
