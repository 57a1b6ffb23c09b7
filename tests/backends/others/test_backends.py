"""Core ML, Vulkan and OpenVINO. Only the last runs here."""

import functools
import logging
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from harness import CL, calls, export, instructions, module, pure
from parameterized import parameterized
from torch import nn
from torch.nn import functional as F

from unclone.backends import Runner, UncloneError, lower, lower_quantized, lower_verified, pte
from unclone.backends.others import common
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.stock import lower_stock
from unclone.backends.testing import assert_matches_eager
from unclone.backends.verify import Mismatch, verify
from unclone.fx_passes.copies import identities

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

DELEGATES = {"coreml": "CoreMLBackend", "vulkan": "VulkanBackend", "openvino": "OpenvinoBackend"}
ROWS = calls((2, 4))


@pytest.fixture(autouse=True, scope="module")
def patterns_exported_once():
    """Vulkan's backend exports the patterns that it fuses anew at each use, which takes seconds."""
    patterns = common.imported("vulkan.patterns", "").fusable_patterns.values()
    for pattern in (one for one in patterns if one.get_graphs_fn):
        pattern.get_graphs_fn = functools.cache(pattern.get_graphs_fn)


def _cnn():
    def forward(self, x):
        one, other = self.stem(x).chunk(2, 1)
        mixed = torch.cat([one, self.mix(other)], 1).view(1, 2, 4, 8, 8).transpose(1, 2)
        return self.head(F.adaptive_avg_pool2d(mixed.reshape(1, 8, 8, 8), 1).flatten(1))

    stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout())
    model = module(forward, stem=stem, mix=nn.Conv2d(4, 4, 1), head=nn.Linear(8, 5))
    return model, calls((1, 3, 16, 16))


def _encoder():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        vocab_size=50,
    )
    model = module(
        lambda self, ids, mask: self.bert(ids, mask).last_hidden_state,
        bert=transformers.BertModel(config),
    )
    return model, [(torch.randint(50, (1, 8)), (torch.arange(8) < n).long()[None]) for n in (6, 8)]


def _decoder():
    def forward(self, token, position):
        x = self.table(token)
        query, key, value = self.project(self.norm(x)).view(1, 1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        self.keys[:, :, position], self.values[:, :, position] = key, value
        seen = torch.arange(128) <= position[:, None]
        mixed = F.scaled_dot_product_attention(query, self.keys, self.values, seen)
        return x + mixed.transpose(1, 2).reshape(1, 1, 16)

    layers = {
        "table": nn.Embedding(9, 16),
        "norm": nn.RMSNorm(16, 1e-6),
        "project": nn.Linear(16, 48),
    }
    # Larger ones would get instructions that clear them at the first call, which stock lacks.
    caches = dict.fromkeys(("keys", "values"), torch.zeros(1, 2, 128, 8))
    steps = [(torch.tensor([[n + 3]]), torch.tensor([n])) for n in range(3)]
    return module(forward, **layers, **caches), steps


@parameterized.expand([(b, make) for b in DELEGATES for make in (_cnn, _encoder, _decoder)])
@pytest.mark.long
def test_no_more_than_stock(backend, make):
    torch.manual_seed(0)
    model, given = make()
    program = export(model, given[0])
    lowered = lower(program, backend=backend)
    stock = lower_stock(program, backend=backend)
    ours, theirs = instructions(lowered), instructions(stock)
    assert 0 < ours.count(DELEGATES[backend]) <= theirs.count(DELEGATES[backend])
    assert len(ours) <= len(theirs)
    assert lowered.report.stats.arena <= inspect_pte(stock.buffer).arena
    assert (lowered.runnable is lowered) == (backend == "openvino")
    assert_matches_eager(lowered.runnable, model, given)


@functools.cache
def _for_core_ml():
    program = export(pure(lambda x: (x * 1).sin()), ROWS[0])
    return program, lower_verified(program, backend="coreml")


def test_a_delegate_that_was_not_run_is_named():
    _, lowered = _for_core_ml()
    assert instructions(lowered) == ["CoreMLBackend"]
    assert lowered.verification.not_run == ("Core ML",) and lowered.verification.calls
    with pytest.raises(UncloneError, match="runtime has no CoreMLBackend"):
        Runner(lowered)


def test_a_wrong_rewrite_is_found_without_the_delegate():
    program = export(pure(lambda x: (x * 2).sin()), ROWS[0])
    with mock.patch.dict(identities.RULES, mul=("wrongly", identities._neutral(2, commutes=True))):
        lowered = lower(program, backend="coreml")
        with pytest.raises(Mismatch):
            verify(lowered, program)


def test_core_ml_computes_in_the_models_precision():
    (delegate,) = _for_core_ml()[1].manager.executorch_program.execution_plan[0].delegates
    assert tuple(s.value for s in delegate.compile_specs if "precision" in s.key) == (b"float32",)


def test_core_ml_takes_a_norm_without_an_epsilon():
    model = nn.RMSNorm(4).eval()
    lowered = lower(export(model, ROWS[0]), backend="coreml")
    assert instructions(lowered) == ["CoreMLBackend"]
    assert_matches_eager(lowered.runnable, model, [(x * 1e-4,) for (x,) in ROWS])


def _adding(self, x):
    return self.total.add_(x) * 2


def _adding_if_positive(self, x):
    torch._assert_async((x > -9).all(), "in range")
    return _adding(self, x)


@parameterized.expand(
    [
        ("zeros", "coreml", _adding, 0, {}, True),
        ("ones", "coreml", _adding, 1, {}, False),
        ("checked", "coreml", _adding_if_positive, 0, {}, False),
        ("callers", "coreml", _adding, 0, {"caller_cache": True}, False),
        ("vulkan", "vulkan", _adding, 0, {}, False),
    ]
)
def test_state_goes_into_a_delegate_only_where_that_is_safe(
    _, backend, forward, first, options, goes
):
    model = module(forward, total=torch.full((2, 4), float(first)))
    found = instructions(lower(export(model, ROWS[0]), backend=backend, **options))
    assert DELEGATES[backend] in found and ("copy_" not in found) == goes
    assert ("scalar_tensor" in found) == (forward is _adding_if_positive)


def test_openvino_fails_a_call_that_breaks_an_assertion():
    model = module(_adding_if_positive, total=torch.ones(2, 4))
    runner = Runner(lower(export(model, ROWS[0]), backend="openvino"))
    with pytest.raises(UncloneError, match="in range"):
        runner(ROWS[0][0] - 100)
    assert_matches_eager(runner, model, ROWS)


def test_openvino_gets_and_gives_channels_last_tensors():
    model = nn.Conv2d(3, 4, 3).eval().to(memory_format=CL)
    given = [(x.to(memory_format=CL),) for (x,) in calls((1, 3, 5, 6))]
    lowered = lower(export(model, given[0]), backend="openvino")
    assert "OpenvinoBackend" in instructions(lowered)
    assert_matches_eager(lowered, model, given)


@parameterized.expand(
    [
        ("rounding", lambda x: (x * 300).half().float(), "_to_dim_order_copy"),
        ("float64", lambda x: (x.double() + 1e9 - 1e9).float(), "add"),
        ("isinf", lambda x: torch.hypot(x, x.flip(0)), "isinf"),
        ("complex", lambda x: torch.view_as_real(torch.fft.rfft(x)) * 2, "_fft_r2c"),
        ("long_sum", lambda x: (x.flatten().repeat(4000).abs() + 1).cumsum(0) % 1000, "cumsum"),
        ("short_sum", lambda x: x.cumsum(1), None),
    ]
)
def test_what_openvino_gets_wrong_stays_outside(_, function, kernel):
    lowered = lower(export(pure(function), ROWS[0]), backend="openvino")
    found = instructions(lowered)
    assert kernel in found if kernel else found == ["OpenvinoBackend"]
    assert_matches_eager(lowered, function, ROWS, atol=0.05 if kernel == "cumsum" else 1e-5, rtol=0)


def test_openvino_takes_dynamic_sizes():
    model, given = nn.Linear(4, 3).eval(), [calls((n, 4))[0] for n in (3, 1, 7)]
    program = export(model, given[0], [{0: torch.export.Dim("n", min=1, max=7)}])
    lowered = lower_verified(program, backend="openvino")
    assert lowered.verification.not_run == ()
    assert_matches_eager(lowered, model, given)


def test_a_size_that_two_delegate_calls_need_is_read_outside_both():
    def forward(x):
        ones = torch.ones(x.shape[0], 4)
        return F.elu(x + ones) * torch.arange(x.shape[0]).float()[:, None]

    given = [calls((n, 4))[0] for n in (3, 7)]
    program = export(pure(forward), given[0], [{0: torch.export.Dim("n", max=7)}])
    lowered = lower(program, backend="vulkan")
    assert instructions(lowered).count("VulkanBackend") == 2
    assert_matches_eager(lowered.runnable, forward, given)


@parameterized.expand([(None,), ("xnnpack",)])
def test_xnnpack_takes_what_is_left_if_asked(fallback):
    # Vulkan has no ELU.
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ELU()).eval()
    given = calls((1, 3, 4, 4))
    lowered = lower_verified(export(model, given[0]), backend="vulkan", fallback=fallback)
    delegates = {one.op for one in pte.read_program(lowered.buffer).methods["forward"].instructions}
    assert "VulkanBackend" in delegates and ("XnnpackBackend" in delegates) == bool(fallback)


@parameterized.expand(
    [
        ("coreml", {"quantize": "int8"}, "--quantize .* does not suit Core ML"),
        ("vulkan", {"qlinear": "8da4w"}, "--qlinear .* does not suit Vulkan"),
        ("openvino", {"cache_dtype": "int8"}, "--cache-dtype .* does not suit OpenVINO"),
        ("coreml", {"fit": "min"}, "--fit .* does not suit Core ML"),
        ("vulkan", {"keep_portable": ["linear"]}, "--keep-portable .* does not suit Vulkan"),
        ("cortex-m4", {"quantize": "int8"}, "--quantize .* CortexMQuantizer"),
        ("cortex-m4", {"fallback": "xnnpack"}, "--fallback .* does not suit Cortex-M"),
        ("xnnpack", {"fallback": "xnnpack"}, "--fallback .* does not suit XNNPACK"),
        ("coreml", {"fallback": "vulkan"}, "Unknown fallback 'vulkan'"),
    ]
)
def test_a_setting_that_does_not_suit_is_refused_by_name(backend, options, message):
    how = lower_quantized if options.keys() & {"quantize", "qlinear"} else lower
    with pytest.raises(UncloneError, match=message):
        how(export(nn.Linear(4, 3).eval(), ROWS[0]), backend=backend, **options)


@pytest.mark.long
def test_importing_a_backend_reports_to_nobody_and_leaves_logging_alone():
    script = """
import logging, os, sys
NETWORK = "socket.connect", "socket.getaddrinfo", "urllib"
sys.addaudithook(lambda event, _: event.startswith(NETWORK) and os._exit(3))
from unclone.backends import registry
for name in ("openvino", "vulkan"):
    registry.named(name).partitioner()
from openvino_telemetry import Telemetry
print(Telemetry().consent, "CI" in os.environ, logging.root.level)
"""
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stdout.split() == [b"False", b"False", b"%d" % logging.WARNING], done.stderr
