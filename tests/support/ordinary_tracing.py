"""Lowering with torch's and ExecuTorch's own traces, to which the quick ones are held."""

import contextlib
from collections import Counter
from unittest import mock

from unclone.backends import pte
from unclone.backends.pte.xnnpack_operators import XnnGraph
from unclone.backends.xnnpack.partitioning import quick_compilation
from unclone.fx_passes.tracing import fake_values


@contextlib.contextmanager
def ordinary_tracing():
    with (
        mock.patch.object(fake_values, "is_plain", return_value=False),
        mock.patch.object(quick_compilation, "PATTERNS_HAVE", {}),
    ):
        yield


def work_in(lowered):
    """Each kernel and each operator of a delegate, with its result's type and shape."""
    found = Counter()
    for method in pte.read_program(lowered.buffer).methods.values():
        for call in method.instructions:
            if call.kind == "delegate":
                operators = XnnGraph(method.delegates[call.target].blob).operators
                found.update((o.kind, o.result.dtype, *o.result.dims) for o in operators)
            elif call.kind == "kernel" and (results := method.tensors_in(call.args[-1])):
                result = method.tensor(results[0]) if isinstance(results[0], int) else results[0]
                found[(call.op, result.dtype, *result.shape)] += 1
    return found
