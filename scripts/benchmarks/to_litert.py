"""Converts benchmark models for LiteRT. Its converter needs an environment with an older torch."""

from __future__ import annotations

import sys
from pathlib import Path

import litert_torch
from models import WORKLOADS

if __name__ == "__main__":
    name, path = sys.argv[1:]
    workload = WORKLOADS[name]()
    litert_torch.convert(workload.module.eval(), workload.inputs(0)).export(str(Path(path)))
