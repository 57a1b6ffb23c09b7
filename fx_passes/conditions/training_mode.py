"""Finds what a module that was exported without `eval()` leaves in its program."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from unclone.fx_passes.core import ops, origin, programs
from unclone.fx_passes.core.errors import UncloneError

# Operators name these in several ways.
_MODES = ("train", "training", "use_input_stats")
_DROP_RATES = ("p", "dropout", "dropout_p")
_GRADIENTS = (OutputKind.GRADIENT_TO_PARAMETER, OutputKind.GRADIENT_TO_USER_INPUT)


def refuse_training_mode(program: ExportedProgram) -> None:
    """A program that returns gradients is meant for training, and passes."""
    if any(spec.kind in _GRADIENTS for spec in program.graph_signature.output_specs):
        return
    for node in programs.all_nodes(program.graph_module):
        if effect := _effect_of_training(node):
            raise UncloneError(
                f"The model is in training mode: {origin.describe(node)} {effect}. Call `eval()` "
                "before you export it. If that is meant, pass --allow-training or "
                "allow_training=True."
            )


def _effect_of_training(node: Node) -> str | None:
    if not ops.schema(node) or ops.is_foreign(node):
        return None
    kind, given = ops.kind(node), ops.arguments(node)
    is_off = "no_training" in kind or "no_update" in kind or "backward" in kind
    if is_off or any(given.get(mode) is False for mode in _MODES):
        return None
    # A norm without running statistics uses those of its input after `eval()` too.
    if given.get("running_mean") is not None:
        return "uses the statistics of each input, and changes its running ones"
    if kind.startswith("rrelu"):
        return "draws its slopes at random"
    can_drop = "dropout" in kind or "dropout" in given or "dropout_p" in given
    return "drops values at random" if can_drop and any(map(given.get, _DROP_RATES)) else None
