"""Decides how each state gets its first value: stored in the file, or by `clearing.py`."""

from __future__ import annotations

from collections.abc import Collection

from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule, Node

from unclone.backends.memory import clearing
from unclone.fx_passes import state
from unclone.fx_passes.core import compat, shapes

# A method stores its zeros only if they add less than this to the file.
_ZERO_BYTES = 16 * 1024


def _states(module: GraphModule, signature: ExportGraphSignature) -> dict[Node, str]:
    buffers, updated = signature.inputs_to_buffers, set(signature.buffers_to_mutate.values())
    placeholders = module.graph.find_nodes(op="placeholder")
    return {n: buffers[n.target] for n in placeholders if buffers.get(n.target) in updated}


def keep_initial_state(
    module: GraphModule,
    signature: ExportGraphSignature,
    store_zeros: bool,
    shared: Collection[str],
    app_can_write: bool = False,
) -> None:
    """Zeros are stored if they are few, and the method's own.

    `Module` loads a method at its first call, so stored zeros would wipe what other methods had
    written to `shared` state. And if the app can write to state by name, the first call is too
    late to clear it.
    """
    states = _states(module, signature)
    zeros = [] if store_zeros else list(filter(state.starts_at_zero, states))
    own = [node for node in zeros if states[node] not in shared]
    # The file holds equal bytes once.
    are_few = sum(set(map(shapes.nbytes, own))) < _ZERO_BYTES
    for node in states:
        # The emitter confuses a named state's stored zeros with any constant that equals them.
        if node in zeros and app_can_write:
            clearing.mark(node, clearing.Moment.AT_LOAD)
        elif node in zeros and not (are_few and node in own):
            clearing.mark(node, clearing.Moment.AT_FIRST_CALL)
        else:
            node.meta[compat.STORES_FIRST_VALUE] = True
