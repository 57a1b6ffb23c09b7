"""Guesses cheaply which cases will be refused, so that they can share a program.

A refusal costs the other cases of its program a second lowering. No outcome depends on the guess.
"""

import functools

import torch
from executorch.runtime import Runtime
from torch.utils._python_dispatch import TorchDispatchMode

from unclone.fx_passes.core import facts


@functools.cache
def _tables():
    names = Runtime.get().operator_registry.operator_names
    kernels = {facts.kind_of(*name.partition(".")[::2]) for name in names}
    return kernels, torch.export.default_decompositions().materialize()


class _NoKernel(Exception):
    pass


class _Decomposing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kernels, decompositions = _tables()
        if facts.kind_of(operator._schema.name).rstrip("_") in kernels:
            return operator(*args, **kwargs or {})
        if operator in decompositions:
            with self:
                return decompositions[operator](*args, **kwargs or {})
        # Functionalization and tracing turn views into copies.
        if operator.is_view or operator.namespace != "aten":
            return operator(*args, **kwargs or {})
        raise _NoKernel


def may_lack_a_kernel(case):
    _tables()
    try:
        with torch.no_grad(), _Decomposing():
            case.function(*(tensor.clone() for tensor in case.tensors))
    except Exception:
        return True
    return False
