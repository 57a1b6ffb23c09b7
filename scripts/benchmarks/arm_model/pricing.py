"""The cycles of each block of instructions, as llvm-mca schedules it in a loop."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Collection

from arm_model.cores import Core
from arm_model.emulation import Code

_TURNS = 20
# llvm-mca charges 100 cycles for a call, whose callee is counted anyway. It has no price for
# system instructions or atomics.
_UNPRICED = re.compile(r"^\s*(bl|blr|svc|mrs|msr|dc|(swp|cas|ldadd|ldset|ldclr|stadd)\w*)\s.*")
_prices: dict[tuple[str, Code], float] = {}


def prices(blocks: Collection[Code], core: Core) -> dict[Code, float]:
    if new := [code for code in blocks if (core.name, code) not in _prices]:
        lines = iter(_disassembled(new))
        regions = (
            ["# LLVM-MCA-BEGIN", *(next(lines) for _ in code), "# LLVM-MCA-END"] for code in new
        )
        settings = [f"-mcpu={core.llvm_name}", f"-iterations={_TURNS}", "-mattr=+dotprod,+fullfp16"]
        views = ["-all-views=false", "-summary-view"]
        listing = "\n".join(line for region in regions for line in region)
        report = _llvm(["llvm-mca-19", "-mtriple=aarch64", *settings, *views], listing)
        for code, cycles in zip(new, re.findall(r"Total Cycles:\s+(\d+)", report), strict=True):
            _prices[core.name, code] = int(cycles) / _TURNS
    return {code: _prices[core.name, code] for code in blocks}


def _disassembled(blocks: list[Code]) -> list[str]:
    data = b"".join(word.to_bytes(4, "little") for code in blocks for word in code)
    command = ["llvm-mc-19", "--disassemble", "-triple=aarch64", "-mattr=+all"]
    listing = _llvm(command, " ".join(map(hex, data)))
    return [_UNPRICED.sub("nop", line) for line in listing.splitlines() if ".text" not in line]


def _llvm(command: list[str], text: str) -> str:
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-1000:]}")
    return done.stdout
