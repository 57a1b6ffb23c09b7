"""Reads and edits finished delegates."""
