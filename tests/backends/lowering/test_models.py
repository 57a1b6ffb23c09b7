"""The kinds of model that people ship, on the real runtime."""

import tempfile
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import ExecutorchBackendConfig
from harness import (
    BACKENDS,
    CL,
    assert_matches_everywhere,
    calls,
    checked,
    export,
    in_four_bits,
    instructions,
    module,
    ramp,
    xnnpack_nodes,
)
from parameterized import parameterized
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from unclone.backends import Runner, UncloneError, lower
from unclone.backends.stock import lower_stock
from unclone.backends.testing import Call, assert_matches_eager

pytestmark = pytest.mark.slow


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.drop = nn.Conv2d(3, 8, 3, padding=1), nn.Dropout()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        h = self.conv(x).relu()
        h = self.drop(h + h.clone()).flatten(2).transpose(1, 2).reshape(-1, 32)
        h = self.second(self.drop(self.first(h)))
        return h


def assert_fused_like_stock(program, reference, all_calls):
    ours, stock = lower(program), lower_stock(program)
    # XNNPACK rounds scales in its own way, so stock's result is the closer reference.
    assert_matches_everywhere(ours, reference, all_calls, rtol=0.02, atol=0.01)
    assert_matches_eager(ours, Runner(stock.buffer), all_calls, rtol=1e-5, atol=1e-5)
    assert set(instructions(ours)) <= set(instructions(stock))
    mine, theirs = sum(xnnpack_nodes(ours), []), sum(xnnpack_nodes(stock), [])
    assert mine.count("XNNFullyConnected") == 2
    assert 0 < mine.count("XNNConvert") <= theirs.count("XNNConvert")
    assert len(ours.buffer) <= 1.02 * len(stock.buffer)


@parameterized.expand([("static", False), ("dynamic", True)])
def test_pt2e_int8(_, dynamic):
    all_calls = calls((1, 3, 4, 4))
    config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
    quantizer = XNNPACKQuantizer().set_global(config)
    observed = prepare_pt2e(export(Small().eval(), all_calls[0]).module(), quantizer)
    for inputs in all_calls:
        observed(*inputs)
    reference = convert_pt2e(observed)
    assert_fused_like_stock(torch.export.export(reference, all_calls[0]), reference, all_calls)


def test_8_bit_activations_with_4_bit_weights():
    model, all_calls = Small().eval().requires_grad_(False), calls((1, 3, 4, 4))
    in_four_bits(model)
    assert_fused_like_stock(torch.export.export(model, all_calls[0]), model, all_calls)


@parameterized.expand(BACKENDS)
def test_float16(backend):
    checked(Small().eval().half(), [(x.half(),) for (x,) in calls((1, 3, 4, 4))], backend=backend)


@parameterized.expand(BACKENDS)
def test_channels_last_with_a_dynamic_batch(backend):
    all_calls = [(calls((n, 3, 4, 4))[0][0].contiguous(memory_format=CL),) for n in (2, 5, 1)]
    dynamic = [{0: torch.export.Dim("batch", min=1, max=5)}]
    checked(Small().eval().to(memory_format=CL), all_calls, dynamic, backend=backend)


def test_dict_keyword_and_plain_arguments():
    def forward(self, batch, power, *, bias):
        return {"sum": batch["a"].clone() + batch["b"] + bias, "power": batch["a"] ** power}

    model = module(forward)
    all_calls = [Call({"a": a, "b": b}, 3, bias=c) for a, b, c in calls((3,), (3,), (3,))]
    program = torch.export.export(model, all_calls[0].args, all_calls[0].kwargs)
    assert_matches_eager(lower(program, donate=["bias"]), model, all_calls)


@parameterized.expand(BACKENDS)
def test_weights_in_a_separate_file(backend):
    model, all_calls = Small().eval(), calls((1, 3, 4, 4))
    config = ExecutorchBackendConfig(external_constants=True)
    program = export(model, all_calls[0])
    if backend == "xnnpack":
        from executorch.exir.passes.external_constants_pass import (
            delegate_external_constants_pass_unlifted,
        )

        unlifted = program.module()
        delegate_external_constants_pass_unlifted(unlifted, lambda node: "weights")
        program = torch.export.export(unlifted, all_calls[0])
    lowered = lower(program, backend=backend, backend_config=config)
    assert len(lowered.buffer) < 2 * 32 * 32 * 4
    with tempfile.TemporaryDirectory() as folder:
        lowered.manager.write_tensor_data_to_file(folder)
        (weights,) = Path(folder).iterdir()
        assert_matches_everywhere(lowered, model, all_calls, weights)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", ramp(8, 4))

    def write(self, row, position):
        self.rows[position] = row.clone()
        return row.sum()

    def read(self, x):
        return x @ self.rows.t()


def method(owner, name, inputs):
    wrapper = module(lambda self, *given: getattr(self.owner, name)(*given), owner=owner)
    return torch.export.export(wrapper, inputs)


@parameterized.expand(BACKENDS)
def test_methods_share_state_also_where_one_only_reads_it(backend):
    cache = Cache()
    writes = [(row, torch.tensor([n])) for n, (row,) in enumerate(calls((1, 4)))]
    reads = calls((2, 4))
    programs = {"write": method(cache, "write", writes[0]), "read": method(cache, "read", reads[0])}
    lowered = lower(programs, backend=backend, constant_methods={"slots": 8}, share_state=True)
    runner = Runner(lowered)
    for write, read in zip(writes, reads, strict=True):
        assert_matches_eager(runner, cache.read, [read], method="read")
        assert_matches_eager(runner, cache.write, [write], method="write")
    assert runner.run("slots") == 8
    assert lowered.report.stats.bytes_copied <= 8 * 4 * 4 + 16


COUNT = torch.zeros(2)


@parameterized.expand(
    [
        ("count", torch.zeros(3), "differ in shape"),
        ("count", torch.ones(2), "start from different values"),
        ("total", COUNT, "are one tensor"),
    ]
)
def test_methods_that_disagree_on_their_state_are_refused(name, tensor, message):
    def counter(name, tensor):
        model = module(lambda self, x: getattr(self, name).add_(x).sum())
        model.register_buffer(name, tensor)
        return torch.export.export(model, (torch.ones(()),))

    with pytest.raises(UncloneError, match=message):
        lower({"first": counter("count", COUNT), "second": counter(name, tensor)})


def llama_attention(self, query, key, position):
    start = position.item()
    torch._check(start >= 0)
    torch._check(start < 8)
    torch.ops.llama.update_cache(key.clone(), self.cache, start)
    return torch.ops.llama.custom_sdpa(query, self.cache, self.cache, start, None, 0.0, True) * 2


def llama_reads_the_old_cache(self, query, key, position):
    before = self.cache * 2
    attended = llama_attention(self, query, key, position)
    key.mul_(2)
    return attended + before[:, :1]


def llama_updates_a_copy(self, query, key, position):
    scratch = self.cache.clone()
    torch.ops.llama.update_cache(key, scratch, 1)
    return scratch - self.cache + query + position


@parameterized.expand(
    [
        (f"{forward.__name__}_{backend}", forward, backend, copies)
        for forward, copies in [
            (llama_attention, 0),
            (llama_reads_the_old_cache, 0),
            (llama_updates_a_copy, 1),
        ]
        for backend in BACKENDS
    ]
)
def test_executorchs_own_attention_and_cache_operators(_, forward, backend, copies):
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    model = module(forward, cache=ramp(1, 8, 2, 4).sin())
    all_calls = [(*qk, torch.tensor([n])) for n, qk in enumerate(calls((1, 1, 2, 4), (1, 1, 2, 4)))]
    lowered = checked(model, all_calls, backend=backend)
    assert lowered.report.stats.bytes_copied // model.cache.nbytes == copies
