"""OpenVINO, on the CPU."""

from __future__ import annotations

import os
from typing import Any
from unittest import mock

from executorch.exir.backend.compile_spec_schema import CompileSpec

from unclone.backends.others import common


def _partitioner() -> Any:
    # When it is imported, OpenVINO reports that to its makers, unless it seems to be in CI.
    with mock.patch.dict(os.environ, CI="true"):
        remedy = 'In a clone of unclone, run: pip install ".[openvino]"'
        module = common.imported("openvino.partitioner", remedy)
    return module.OpenvinoPartitioner([CompileSpec("device", b"CPU")])


BACKEND = common.compiler("openvino", "OpenVINO", "OpenvinoBackend", _partitioner, runs_here=True)
