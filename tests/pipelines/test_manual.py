"""Runs the manual's examples."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from parameterized import parameterized

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("models", "pipelines", "donation", "memory", "testing")),
]

pytestmark = pytest.mark.primary


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@parameterized.expand(PAGES)
def test_the_python_blocks_of_a_page_run_in_order(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    assert blocks
    Path("page.py").write_text("\n".join(blocks))
    for name, value in runpy.run_path("page.py").items():
        if name.startswith("test_"):
            value()


def test_every_link_leads_to_a_file():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        assert [t for t in targets if not (page.parent / t).exists()] == [], page


def test_the_public_names_are_the_listed_ones():
    from unclone import backends, fx_passes

    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    for package in (backends, fx_passes):
        assert {name for name in package.__all__ if getattr(package, name)} <= listed


def test_prefill_and_decode_give_the_tokens_of_transformers():
    from transformers import LlamaConfig, LlamaForCausalLM

    example = runpy.run_path(str(ROOT / "docs/generate.py"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 200}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.5)).eval()
    expected = example["generate_with_transformers"](model, [5, 9, 33, 7, 21], 20)
    assert len(set(expected)) > 5
    assert example["generate"](model, [5, 9, 33, 7, 21], 20) == expected
