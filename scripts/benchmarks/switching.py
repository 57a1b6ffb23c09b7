"""What four adapters of rank 16 cost SmolLM2-135M in 4 bits. FOLDER gets them, and the files."""

from __future__ import annotations

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import tokens

# isort: split
import peft
import transformers
from models import SMOLLM
from timing import interleaved, print_table, quiet, set_threads

# peft's default is the queries and the values.
_TARGETS = {"default": None, "all-linear": "all-linear"}


def _adapter(folder: Path, targets: str | None) -> Path:
    if not folder.exists():
        config = peft.LoraConfig(
            r=16, lora_alpha=1, target_modules=targets, init_lora_weights=False
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM)
        peft.get_peft_model(model, config).save_pretrained(str(folder))
    return folder


def _seconds(paths: dict[str, tuple[Path, ...]]) -> dict[str, dict[str, float]]:
    """By step, and then by file."""
    files, loading = {}, {}
    for name, own_paths in paths.items():
        start = time.perf_counter()
        files[name] = tokens.Loaded(*own_paths)
        loading[name] = time.perf_counter() - start
    seconds = {"loading": loading}
    for count in (1, 128):
        calls = {name: partial(file.call, count) for name, file in files.items()}
        seconds[str(count)] = interleaved(calls, 6)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--loads", type=int, default=9, help="0 only lowers")
    options = parser.parse_args()
    (folder := options.folder).mkdir(parents=True, exist_ok=True)
    quiet()
    flags = *tokens.CHAT, *tokens.FOUR_BITS
    paths: dict[str, tuple[Path, ...]] = {
        "none": (tokens.lowered(SMOLLM, folder / "none.pte", *flags),)
    }
    for name, targets in _TARGETS.items():
        own = [f"--adapter={_adapter(folder / f'{name}{n}', targets)}" for n in range(4)]
        paths[name] = (
            tokens.lowered(SMOLLM, folder / f"{name}.pte", *flags, *own),
            folder / f"{name}.{name}0.ptd",
        )
    if not options.loads:
        return
    set_threads(2)
    # Each load places the weights anew in memory, which moves a token's time by several percent.
    runs = [_seconds(paths) for _ in range(options.loads)]
    rows = {}
    for name, own_paths in paths.items():
        patterns = {"adapters": f"{name}?/*.safetensors", "files": f"{name}.*pt[ed]"}
        sizes = {
            what: sum(one.stat().st_size for one in folder.glob(pattern))
            for what, pattern in patterns.items()
        }
        sizes["resident"] = tokens.resident_bytes(*own_paths)
        rows[name] = {"": name} | {f"{what} MB": f"{n / 1e6:.1f}" for what, n in sizes.items()}
        for step in runs[0]:
            seconds = statistics.median(run[step][name] for run in runs)
            ratio = statistics.median(run[step][name] / run[step]["none"] for run in runs)
            rows[name][f"ms for {step}"] = f"{seconds * 1e3:.2f} ({ratio - 1:+.0%})"
    print_table([*rows.values()])


if __name__ == "__main__":
    main()
