"""What quantization lost, in the user's words, for the terminal and for the page."""

from __future__ import annotations

from collections import Counter

from unclone.backends.budget import ERRORS
from unclone.backends.report import Loss
from unclone.scripts.wording import plural, short_source

_SAMPLES = {
    "given": "{} that it was not calibrated on",
    "generated": "{} of the model's own text that it was not calibrated on",
    "random": "{} of random input",
}
_FIGURES = {
    "kl": "KL divergence {:.3g}",
    "agreement": "same top choice {:.1%}",
    "cosine": "cosine similarity {:.4f}",
    "snr_db": "signal to noise {:.1f} dB",
}


def summary(loss: Loss) -> list[str]:
    figures = [
        text.format(loss.figures[name]) for name, text in _FIGURES.items() if name in loss.figures
    ]
    if "accuracy" in loss.figures:
        figures.append("accuracy {accuracy:.1%}, from {float_accuracy:.1%}".format(**loss.figures))
    if {"perplexity", "float_perplexity"} <= loss.figures.keys():
        figures.append(
            "perplexity {perplexity:.4g}, from {float_perplexity:.4g}".format(**loss.figures)
        )
    samples = _SAMPLES[loss.source].format(plural(loss.samples, "sample"))
    lines = [
        f"Against the float model, on {samples}:",
        f"  {'; '.join(figures) or 'the results have NaN or infinity'}",
        f"  error for --max-error ({ERRORS[loss.measure]}): {loss.error:.3g}",
    ]
    if loss.source == "random":
        lines.append("On random input these figures mean little. Give real inputs with --samples.")
    if loss.layers:
        counts = Counter(layer.precision for layer in loss.layers).most_common()
        lines.append(f"Layers: {', '.join(f'{count} in {name}' for name, count in counts)}.")
    return [*lines, *loss.notes]


def layer_rows(loss: Loss, most: int | None = None) -> list[list[str]]:
    """Empty if no layer was ranked."""
    rows = [
        [
            layer.module or "the model",
            layer.precision,
            f"{layer.share:.1%}",
            short_source(layer.source or ""),
        ]
        for layer in loss.layers[:most]
    ]
    return rows and [["Costliest layers", "Precision", "Share", "Source"], *rows]
