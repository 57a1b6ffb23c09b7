"""Which state gets its first value from the file, and which relies on a cleared arena."""

from __future__ import annotations

from collections.abc import Collection
from itertools import accumulate

from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule

from unclone.fx_passes import state
from unclone.fx_passes.core import compat, shapes

# A method stores zeros only while they add less than this to the file.
_ZERO_BYTES = 16 * 1024


def keep_initial_state(
    module: GraphModule,
    signature: ExportGraphSignature,
    store_zeros: bool,
    left_to_clearing: Collection[str],
) -> None:
    """Zeros are stored while they are few, smallest first.

    Shared ones are left to clearing: `Module` loads a method at its first call, and stored zeros
    would then wipe what the other methods had written.
    """
    buffers, updated = signature.inputs_to_buffers, set(signature.buffers_to_mutate.values())
    states = [
        n for n in module.graph.find_nodes(op="placeholder") if buffers.get(n.target) in updated
    ]
    zeros = [] if store_zeros else list(filter(state.starts_at_zero, states))
    own = [node for node in zeros if buffers[node.target] not in left_to_clearing]
    # The file holds equal bytes once.
    sizes = sorted(set(map(shapes.nbytes, own)))
    cheap = {
        size for size, total in zip(sizes, accumulate(sizes), strict=True) if total < _ZERO_BYTES
    }
    for node in states:
        if node not in zeros or (node in own and shapes.nbytes(node) in cheap):
            node.meta[compat.STORES_FIRST_VALUE] = True
