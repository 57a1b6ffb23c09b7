"""Names what a generated program exercises, so that a run can say what it covered."""

from __future__ import annotations

from collections import Counter

from fuzzer.program import Program

STATEMENT_FEATURES = (
    "attention",
    "convolution",
    "layer used twice",
    "activation",
    "read of old state",
    "folded constant",
    "torchao weights",
    "swappable weights",
    "experts",
    "control flow",
    "while loop",
    "operator without a kernel",
    "size that depends on data",
    "assertion",
    "calls that must fail",
    "long cache",
    "batched cache",
    "windowed cache",
    "ring cache",
    "cache with dynamic tokens",
)
FORM_FEATURES = ("gather", "norm", "recurrent layer", "cast", "rotary embedding", "sibling linears")


def _buffers(program: Program) -> Counter[str]:
    """The line that makes each buffer, and how many methods use it."""
    lines = (line for method in program.methods for line in program.members_of(method))
    return Counter(line for line in lines if "register_buffer" in line)


def _has_odd_strides(program: Program) -> bool:
    return any(x.has_odd_strides for method in program.methods for x in program.inputs_of(method))


def _has_large_maximum(program: Program) -> bool:
    is_dynamic = any(x.dynamic_dims for m in program.methods for x in program.inputs_of(m))
    return is_dynamic and max(program.sizes) > 16


_PROGRAM_FEATURES = {
    "short example, large maximum": _has_large_maximum,
    "two dynamic sizes": lambda program: any(x.other_dims for x in program.inputs),
    "zero state": lambda program: any("torch.zeros" in line for line in _buffers(program)),
    "half precision": lambda program: program.is_half,
    "static quantization": lambda program: (program.quantization or {}).get("is_dynamic") is False,
    "dynamic quantization": lambda program: (program.quantization or {}).get("is_dynamic"),
    "linears that we quantize": lambda program: program.options.get("qlinear"),
    "our static int8": lambda program: "static_int8" in program.options,
    "unusual input strides": _has_odd_strides,
    "several methods": lambda program: len(program.methods) > 1,
    "method without inputs": lambda program: not all(map(program.inputs_of, program.methods)),
    "shared state": lambda program: max(_buffers(program).values(), default=0) > 1,
    "narrow cache": lambda program: program.options.get("cache_dtype"),
    "rolling cache": lambda program: program.options.get("rolling_cache"),
    "the caller's cache": lambda program: program.options.get("caller_cache"),
    "external constants": lambda program: program.options.get("external_constants"),
}
FEATURES = (*STATEMENT_FEATURES, *_PROGRAM_FEATURES)


def features(program: Program) -> frozenset[str]:
    whole = {name for name, applies in _PROGRAM_FEATURES.items() if applies(program)}
    return program.statement_features | whole


def is_basic(found: frozenset[str]) -> bool:
    """Only copies, views, updates, plain layers and control flow."""
    return found <= {"control flow", "while loop", "short example, large maximum"}
