"""Reads any `.pte`, without torch."""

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
    "read_program",
]
