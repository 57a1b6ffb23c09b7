"""Edits that make a graph right on the kernels, before it is planned."""
