"""Reads any `.pte`, without torch. Only `edits/` writes."""

from unclone.backends.pte.edits.loop_counters import clear_counters_first
from unclone.backends.pte.reader import (
    SCALAR_TYPES,
    Instruction,
    InvalidProgram,
    Method,
    Program,
    Tensor,
    ValueList,
    read_program,
)

__all__ = [
    "SCALAR_TYPES",
    "Instruction",
    "InvalidProgram",
    "Method",
    "Program",
    "Tensor",
    "ValueList",
    "clear_counters_first",
    "read_program",
]
