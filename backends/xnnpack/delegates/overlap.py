"""Whether an XNNPACK delegate may write an output over one of its inputs.

XNNPACK checks no overlap, and fuses and re-sorts nodes differently on each processor. So only
data dependence counts, and any node may merge with its neighbours. That leaves one safe shape:
all that is computed from the input is elementwise and ends in the output, which nothing reads.
A reader of the output could take over its producer's work, and so read the input once more.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache

from unclone.backends.pte import xnnpack_operators as xnn
from unclone.fx_passes.core.reachability import reachable

ELEMENTWISE = frozenset(
    """Abs Add ApproxGelu Ceiling Clamp Cos Div ELU Exp Floor Gelu Hardswish LeakyReLU Log Maximum
    Minimum Multiply Negate ReciprocalSquareRoot Sigmoid Sin Square SquareRoot Subtract Tanh
    """.split()
)


@lru_cache(maxsize=64)
def _read(blob: bytes) -> tuple[dict[int, xnn.XnnTensor], xnn.Readers]:
    """The call's arguments by position, and the operators that read each tensor."""
    graph = xnn.XnnGraph(blob)
    arguments = {t.fields["external_id"]: t for t in graph.tensors if t.fields["flags"]}
    return arguments, xnn.readers_of(graph.operators)


def may_overwrite(blob: bytes, inputs: Collection[int], outputs: Collection[int]) -> bool:
    """Whether the tensor passed at positions `outputs` may lie on the one passed at `inputs`.

    The two must have one shape and layout, which every value between them then has too.
    """
    arguments, readers = _read(blob)
    old = {tensor for position, tensor in arguments.items() if position in inputs}
    new = {tensor for position, tensor in arguments.items() if position in outputs}
    if not new or any(readers[tensor] for tensor in new):
        return False
    others = set(arguments.values()) - new
    derived = reachable(old, lambda tensor: [reader.result for reader in readers[tensor]])
    operators = (reader for tensor in derived for reader in readers[tensor])
    return all(one.kind in ELEMENTWISE and one.result not in others for one in operators)
