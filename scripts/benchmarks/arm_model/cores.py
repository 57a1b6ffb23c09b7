"""The big and the little core of a typical phone."""

from __future__ import annotations

from typing import NamedTuple


class Cache(NamedTuple):
    kib: int
    ways: int
    # To and from the next level, which for the last is main memory. These rates are assumed.
    bytes_per_cycle: float


class Core(NamedTuple):
    name: str
    # What Linux calls the core's part. XNNPACK chooses its kernels by it.
    part: int
    llvm_name: str
    caches: tuple[Cache, Cache, Cache]


# llvm-mca has no pipeline of its own for the Cortex-A76. The Neoverse N1 is the same design.
_BIG = Core("A76", 0xD0B, "neoverse-n1", (Cache(64, 4, 32), Cache(256, 8, 16), Cache(2048, 16, 4)))
_LITTLE = Core("A55", 0xD05, "cortex-a55", (Cache(32, 4, 16), Cache(128, 4, 8), Cache(2048, 16, 3)))
CORES = {core.name: core for core in (_BIG, _LITTLE)}
