"""Records what became of each weight that both a delegate and the program itself hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch.export import ExportedProgram

from unclone.backends.pte.edits.tied_weights import SMALLEST
from unclone.fx_passes.core import programs, shapes
from unclone.fx_passes.core.record import Decision
from unclone.fx_passes.core.rewriter import decision


def tied_weights(program: ExportedProgram, saved: Sequence[int]) -> Iterator[Decision]:
    """A decision for each such weight. `saved` has the sizes of the copies cut out of the file."""
    modules = program.graph_module.modules()
    delegates = [module.original_module for module in modules if hasattr(module, "original_module")]
    inside = {tensor.data_ptr() for one in delegates for *_, tensor in programs.stored(one)}
    for node, _, tensor in programs.stored(program):
        if node.users and shapes.nbytes(node) >= SMALLEST and tensor.data_ptr() in inside:
            if shapes.nbytes(node) in saved:
                yield decision(node, "removed", "a delegate reads this weight from the same bytes")
            else:
                yield decision(
                    node, "kept", "a delegate stores this weight too, in a form of its own"
                )
