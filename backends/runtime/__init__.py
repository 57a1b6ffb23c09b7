"""Calling a `.pte` on the Python runtime."""
