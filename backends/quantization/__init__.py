"""Quantizes a float program, and measures what that lost. `entry.py` has the way through."""
