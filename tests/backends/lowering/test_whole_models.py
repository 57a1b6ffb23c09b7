"""Models that lower with their post-processing. The benchmarks time larger ones."""

import runpy
from pathlib import Path

import pytest
from harness import checked
from parameterized import parameterized

pytestmark = pytest.mark.slow

MODELS = runpy.run_path(str(Path(__file__).parents[3] / "scripts/benchmarks/whole_models.py"))


@parameterized.expand(MODELS["NAMES"])
@pytest.mark.long
def test_it_matches_eager(name):
    model, inputs = MODELS["make"](name, is_tiny=True)
    checked(model, list(map(inputs, range(5))))


def test_the_samplers_texts_end_at_once_early_and_at_the_limit():
    model, inputs = MODELS["make"]("sampler", is_tiny=True)
    counts = {int(model(*inputs(call))[1]) for call in range(5)}
    assert {0, 9} < counts, counts
