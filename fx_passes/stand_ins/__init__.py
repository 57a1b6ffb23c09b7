"""Operators that the runtime has no kernel for, written with those that it has."""
