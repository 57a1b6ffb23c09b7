"""Attention without copies, and how its caches are read and stored."""
