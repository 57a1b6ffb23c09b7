"""Limits on a lowered program's copies and arena."""

from __future__ import annotations

from dataclasses import dataclass

from unclone.backends.report import Report

_MOST_LISTED = 20


@dataclass(frozen=True)
class Budget:
    """Upper limits, inclusive, over all methods. None leaves a figure unlimited."""

    copies: int | None = None
    copied_bytes: int | None = None
    arena: int | None = None
    delegate_copied_bytes: int | None = None

    def overrun(self, report: Report) -> str | None:
        """What exceeds the budget and which copies remain, or None if everything fits."""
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
            return None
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
        return "\n".join(lines)
