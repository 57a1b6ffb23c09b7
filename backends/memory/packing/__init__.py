"""Gives storages their offsets. It knows nothing of graphs, and needs no torch."""

from unclone.backends.memory.packing.packer import Extent, Item, most_live, pack

__all__ = ["Extent", "Item", "most_live", "pack"]
