"""CPU time and peak memory of the command on language models, on one thread.

Each run starts with an empty cache folder, unless it is a second one. FOLDER gets the files, and
checkpoints with the shapes of Llama 3.2 and random weights, which take 9 GB.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from timing import print_table

_CHAT = "--max_prompt_len 512 --logits last --max_seq_len"
_FOUR_BITS = "--qlinear 8da4w --qembedding 8w"
_SMOLLM = "HuggingFaceTB/SmolLM2-{}-Instruct"
_SHAPES = {
    "1b": {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32},
    "3b": {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24},
}
# A model, and the flags of a first run and of any later ones.
CASES = {
    "135m": (_SMOLLM.format("135M"), [f"--target-size 105MB {_CHAT} {n}" for n in (4096, 2048)]),
    "360m": (_SMOLLM.format("360M"), [f"--target-size 260MB {_CHAT} 4096"]),
    **{f"{shape}-quick": (shape, [f"{_FOUR_BITS} --no-calibration"]) for shape in _SHAPES},
    **{shape: (shape, [_FOUR_BITS]) for shape in _SHAPES},
}


def _save_llama(shape: str, folder: Path) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file

    common = {"vocab_size": 128256, "intermediate_size": 8192, "num_key_value_heads": 8}
    config = transformers.LlamaConfig.from_dict(
        {
            **common,
            **_SHAPES[shape],
            "tie_word_embeddings": True,
            "architectures": ["LlamaForCausalLM"],
        }
    )
    with torch.device("meta"):
        shapes = {k: v.shape for k, v in transformers.LlamaForCausalLM(config).named_parameters()}
    torch.manual_seed(0)
    weights = {
        key: (0.02 * torch.randn(size) if len(size) > 1 else torch.ones(size)).bfloat16()
        for key, size in shapes.items()
    }
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _measured(model: str, flags: str, output: Path, kept: Path) -> dict[str, str]:
    command = [sys.executable, "-m", "unclone.scripts", "lower", f"hf:{model}", "-o", str(output)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "UNCLONE_CACHE_DIR": str(kept)}
    process = subprocess.Popen([*command, *flags.split()], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return {
        "CPU s": f"{usage.ru_utime + usage.ru_stime:.0f}",
        "peak GB": f"{usage.ru_maxrss * 1024 / 1e9:.1f}",
        "file MB": f"{output.stat().st_size / 1e6:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    options, rows = parser.parse_args(), []
    options.folder.mkdir(parents=True, exist_ok=True)
    for case in options.cases or CASES:
        model, runs = CASES[case]
        if model in _SHAPES:
            if not ((folder := options.folder / model) / "model.safetensors").exists():
                # In another process, since a child's peak starts from its parent's.
                with ProcessPoolExecutor(1) as pool:
                    pool.submit(_save_llama, model, folder).result()
            model = str(folder)
        shutil.rmtree(kept := options.folder / f"{case}-kept", ignore_errors=True)
        for number, flags in enumerate(runs):
            output = options.folder / f"{case}-{number}.pte"
            rows.append({"case": case, "flags": flags, **_measured(model, flags, output, kept)})
        shutil.rmtree(kept)
    print_table(rows)


if __name__ == "__main__":
    main()
