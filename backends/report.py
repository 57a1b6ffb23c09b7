"""What a lowering did, as plain data with a versioned JSON form."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from unclone.backends.pte.stats import Stats
from unclone.fx_passes.core.record import Decision

FORMAT_VERSION = 1
# In the reason of a layer that trades bytes for speed, this stands between the two.
FASTER_FOR = "times as fast for"


@dataclass(frozen=True)
class Donation:
    """One donated input. `input` and `outputs` are positions in the `.pte` method."""

    method: str
    name: str
    input: int
    shape: list[int]
    dtype: str
    # The outputs that live in this input's memory.
    outputs: list[int]
    # Why nothing could use its memory, or None when something does.
    unusable: str | None = None


@dataclass(frozen=True)
class Requirement:
    """Something that the app must do for the program to be right."""

    # shared_arenas, callers_cache or rolling_cache
    kind: str
    states: list[str]
    message: str


@dataclass(frozen=True)
class TiledStretch:
    """Operators that run in pieces. `first` and `last` are module paths, or names of nodes."""

    first: str
    last: str
    # The line that makes the stretch's largest tensor.
    source: str | None
    operators: int
    pieces: int
    # That tensor's shape, and the dimension along which it is cut.
    shape: list[int]
    dim: int


@dataclass(frozen=True)
class Fit:
    """What `fit` did to one method, and at what price."""

    method: str
    budget: int | str
    arena_before: int
    arena: int
    added_instructions: int
    # Bytes of the runtime's method allocator, on a 64-bit target.
    added_method_memory: int
    stretches: list[TiledStretch]


@dataclass(frozen=True)
class QuantizedTensor:
    """An input or output that `quantized_io` left in integers: `(integer - zero_point) * scale`."""

    method: str
    # input or output
    kind: str
    position: int
    dtype: str
    scale: float
    zero_point: int
    quant_min: int
    quant_max: int


@dataclass(frozen=True)
class StoredCache:
    """A buffer or a donated input whose keys or values are stored in pages."""

    name: str
    dtype: str
    # As many as the model has. The pages of a rolling cache hold fewer.
    slots: int
    # Pages, heads, the slots of a page, and the width of a head.
    shape: list[int]


@dataclass(frozen=True)
class Verification:
    calls: int
    # False when the program draws random numbers, so that only shapes and dtypes were compared.
    compared: bool
    largest_error: float
    # What limits the comparison, as sentences.
    notes: tuple[str, ...] = ()
    # The backends in the file that cannot run here. Other kernels ran the rewritten program.
    not_run: tuple[str, ...] = ()


@dataclass(frozen=True)
class LayerLoss:
    module: str | None
    source: str | None
    # Such as 8da4w/32: 8-bit dynamic activations, and 4-bit weights in groups of 32.
    precision: str
    # Its estimated part of what all layers cost.
    share: float


@dataclass(frozen=True)
class Loss:
    """How far the file's results are from the float model's."""

    # kl, cosine, top1 or snr
    measure: str
    # What `max_error` limits. 0 is no loss.
    error: float
    figures: dict[str, float]
    # Where the samples came from: given, generated or random.
    source: str
    samples: int
    # Most costly first.
    layers: list[LayerLoss]
    # What else to know of the figures and of the plan, in sentences.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    backend: str
    versions: dict[str, str]
    stats: Stats
    decisions: list[Decision] = field(default_factory=list)
    donations: list[Donation] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)
    quantized_io: list[QuantizedTensor] = field(default_factory=list)
    loss: Loss | None = None
    caches: list[StoredCache] = field(default_factory=list)

    def remaining_copies(self) -> list[Decision]:
        """The copies that the program still makes, largest first."""
        remaining = [d for d in self.decisions if d.action == "kept"]
        return sorted(remaining, key=lambda d: -d.bytes)

    def faster_convolutions(self) -> list[Decision]:
        """The layers that `weight_growth` was spent on. Their `bytes` are what the file gained."""
        return [d for d in self.decisions if d.action == "rewritten" and FASTER_FOR in d.reason]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"
