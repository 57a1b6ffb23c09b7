"""Judges large families of small cases against eager."""
