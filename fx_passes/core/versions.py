"""Which ExecuTorch and torch releases go together. Imports neither."""

from __future__ import annotations

import re
from importlib import metadata

from unclone.fx_passes.core.errors import UncloneError

TORCH_FOR_EXECUTORCH = {(1, 6): (2, 15), (1, 5): (2, 14)}


def series(version: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


def installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise UncloneError(f"{package} is not installed. Run: pip install {package}") from None


def require_matching(executorch: str, torch: str) -> None:
    """Refuse a pair whose binaries do not fit, before it fails with an undefined symbol."""
    wanted = TORCH_FOR_EXECUTORCH.get(series(executorch))
    if wanted is None or executorch.startswith("1.5.0"):
        raise UncloneError(
            f"ExecuTorch {executorch} is not supported: unclone needs 1.6.x or 1.5.1. "
            "Run: pip install 'executorch==1.6.*'"
        )
    if series(torch) != wanted:
        release = "{}.{}".format(*wanted)
        raise UncloneError(
            f"ExecuTorch {executorch} needs torch {release}, but torch {torch} is installed. "
            f"Run: pip install 'torch=={release}.*'"
        )


def own() -> str:
    try:
        return metadata.version("unclone")
    except metadata.PackageNotFoundError:
        return "unknown"
