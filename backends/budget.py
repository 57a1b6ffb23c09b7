"""Limits on a lowered program's copies and arena, and on what quantization may lose."""

from __future__ import annotations

from dataclasses import dataclass

from unclone.backends.report import Loss, Report
from unclone.fx_passes.core.errors import UncloneError

_MOST_LISTED, _MOST_LAYERS = 20, 5
# What `Loss.error` is, for each measure.
ERRORS = {
    "kl": "KL divergence",
    "cosine": "1 - cosine similarity",
    "top1": "share of changed top classes",
    "snr": "noise over signal",
}


def _too_little_evidence(source: str, samples: int, limit: float) -> list[str]:
    if source == "random":
        measured, remedy = "random input", "Give real inputs with --samples"
    elif samples < 2:
        measured, remedy = "one sample", "Give at least 8 samples, since a quarter of them measure"
    else:
        return []
    return [
        f"An error that is measured on {measured} cannot show that it stays within {limit:g}. "
        f"{remedy}."
    ]


@dataclass(frozen=True)
class Budget:
    """Upper limits, inclusive, over all methods. None leaves a figure unlimited."""

    copies: int | None = None
    copied_bytes: int | None = None
    arena: int | None = None
    delegate_copied_bytes: int | None = None
    error: float | None = None

    def __post_init__(self) -> None:
        if self.error is not None and not self.error >= 0:
            raise ValueError(f"The largest error is {self.error}. Give a number of 0 or more.")

    def overrun(self, report: Report) -> str | None:
        """What exceeds the budget and where it comes from, or None if everything fits."""
        return "\n".join([*self._over_error(report.loss), *self._over_copies(report)]) or None

    def require_evidence(self, source: str, samples: int) -> None:
        """Refuse samples on which no loss would count, before the work is done."""
        if self.error is not None and (lack := _too_little_evidence(source, samples, self.error)):
            raise UncloneError(lack[0])

    def _over_error(self, loss: Loss | None) -> list[str]:
        if self.error is None:
            return []
        if loss is None:
            raise ValueError("No loss was measured, so there is no error to limit.")
        if loss.error <= self.error:
            return _too_little_evidence(loss.source, loss.samples, self.error)
        lines = [
            f"error ({ERRORS[loss.measure]}): {loss.error:.3g} is over the budget of {self.error:g}"
        ]
        if loss.layers:
            lines.append("Layers that cost most:")
        for layer in loss.layers[:_MOST_LAYERS]:
            where = layer.source or "no source line"
            lines.append(
                f"  {where}: {layer.module or 'the model'}, {layer.precision}, {layer.share:.0%}"
            )
        return lines

    def _over_copies(self, report: Report) -> list[str]:
        stats = report.stats
        figures = [
            ("copies", stats.copies, self.copies),
            ("copied bytes", stats.bytes_copied, self.copied_bytes),
            ("arena bytes", stats.arena, self.arena),
            ("bytes copied in delegates", stats.delegate_bytes_copied, self.delegate_copied_bytes),
        ]
        lines = [
            f"{name}: {actual:,} is over the budget of {limit:,}"
            for name, actual, limit in figures
            if limit is not None and actual > limit
        ]
        if not lines:
            return []
        copies = report.remaining_copies()
        if copies:
            lines.append("Remaining copies, largest first:")
        for copy in copies[:_MOST_LISTED]:
            where = copy.source or "no source line"
            lines.append(f"  {where}: {copy.op}, {copy.bytes:,} bytes: {copy.reason}")
            if copy.hint:
                lines.append(f"    {copy.hint}")
        if rest := copies[_MOST_LISTED:]:
            lines.append(f"  and {len(rest):,} more, {sum(c.bytes for c in rest):,} bytes in all")
        return lines
