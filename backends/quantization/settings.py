"""What the user asks of quantization. It imports no torch, so the command can check it first."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from unclone.backends import registry
from unclone.fx_passes.core.errors import QuantizationWarning, UncloneError

QLINEARS = ("8da4w", "8da8w", "8w")
QEMBEDDINGS = ("4w", "8w")
STATIC = ("int8",)
MEASURES = KL, COSINE, TOP1, NOISE = ("kl", "cosine", "top1", "snr")

_SCHEMES = ("qlinear", "qembedding", "quantize", "target_size")
# A setting, and those of which it needs one.
_NEEDS = {
    "qlinear_group_size": ("qlinear",),
    "qembedding_group_size": ("qembedding",),
    "keep_float": _SCHEMES,
    "keep_8bit": ("qlinear", "qembedding", "target_size"),
    "no_calibration": ("qlinear", "qembedding", "target_size"),
    "uint8_image": ("quantize",),
    "pixel_mean": ("uint8_image",),
    "pixel_std": ("uint8_image",),
    "flip_channels": ("uint8_image",),
}
_EXCLUDES = {
    "target_size": ("qlinear", "qembedding", "quantize"),
    "quantize": ("qlinear", "no_calibration"),
}


@dataclass(frozen=True)
class Quantization:
    """The command's flags of the same names."""

    qlinear: str | None = None
    qlinear_group_size: int | None = None
    qembedding: str | None = None
    qembedding_group_size: int | None = None
    quantize: str | None = None
    target_size: int | None = None
    # Module paths, in which `*` stands for anything. A module stands for all that it contains.
    keep_float: Sequence[str] = ()
    keep_8bit: Sequence[str] = ()
    uint8_image: bool = False
    # For each channel, as the model's input is `(pixel / 255 - mean) / std`.
    pixel_mean: Sequence[float] = ()
    pixel_std: Sequence[float] = ()
    # Whether the model then takes the channels in reverse order, as B, G, R.
    flip_channels: bool = False
    # Round without samples, and let no model write any.
    no_calibration: bool = False

    def __post_init__(self) -> None:
        choices = {"qlinear": QLINEARS, "qembedding": QEMBEDDINGS, "quantize": STATIC}
        for name, known in choices.items():
            if (value := getattr(self, name)) not in (None, *known):
                raise UncloneError(f"{_flag(name)} is {value!r}. Give one of {', '.join(known)}.")
        for name in ("keep_float", "keep_8bit"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        for name in ("target_size", "qlinear_group_size", "qembedding_group_size"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 0):
                raise UncloneError(f"{_flag(name)} is {value!r}. Give a whole number of 0 or more.")
        for name, needed in _NEEDS.items():
            if self._has(name) and not any(map(self._has, needed)):
                others = " or ".join(map(_flag, needed))
                raise UncloneError(f"{_flag(name)} has no effect without {others}. Add that.")
        for name, excluded in _EXCLUDES.items():
            if self._has(name) and (other := next(filter(self._has, excluded), None)):
                raise UncloneError(f"{_flag(name)} cannot go with {_flag(other)}. Leave one out.")
        if self.qlinear == "8w" and self.qlinear_group_size:
            raise UncloneError("--qlinear 8w has one scale per row. Leave the group size out.")
        if not all(spread > 0 for spread in self.pixel_std):
            raise UncloneError("--pixel-std takes only numbers above 0.")

    @property
    def rounds_linears(self) -> bool:
        return bool(self.qlinear or self.quantize) or self.target_size is not None

    def weight_growth(self, given: int | None) -> int | None:
        """Within a target size, the bytes go to precision unless the user gives some to speed."""
        return 0 if given is None and self.target_size is not None else given

    def require_backend(self, backend: str) -> None:
        registry.named(backend).require_suitable(vars(self))
        if self.qlinear == "8w" and backend == "portable":
            message = (
                "Without XNNPACK, --qlinear 8w only shrinks the file: every call widens each "
                "weight to float, which is slower than the float model."
            )
            warnings.warn(message, QuantizationWarning, stacklevel=3)

    def _has(self, name: str) -> bool:
        value = getattr(self, name)
        return bool(value) if isinstance(value, (bool, Sequence)) else value is not None

    @property
    def is_asked(self) -> bool:
        return any(map(self._has, _SCHEMES))


def _flag(name: str) -> str:
    return f"--{name if name.endswith('group_size') else name.replace('_', '-')}"


def is_named(module: str | None, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches whole parts of the path: `mlp` matches `layers.0.mlp.up`."""
    return any(fnmatchcase(f".{module or ''}.", f"*.{pattern}.*") for pattern in patterns)
