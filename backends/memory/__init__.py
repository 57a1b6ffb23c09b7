"""Scheduling, buffer reuse and placement."""
