"""Loops and branches: `while_loop` and recurrent layers as `scan`, and work on bodies."""
