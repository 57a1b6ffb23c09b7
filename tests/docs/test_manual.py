"""Runs the manual's examples."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from arm_host import ArmRunner, why_unavailable
from parameterized import parameterized

from unclone.backends import Runner

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    *(
        f"docs/guides/{name}.md"
        for name in ("models", "pipelines", "donation", "testing", "operators", "convolutions")
    ),
    *(
        f"docs/guides/{name}.md"
        for name in ("fitting", "microcontrollers", "loops", "quantization", "caches", "backends")
    ),
    "docs/guides/data-sizes.md",
    *(f"docs/internals/{name}.md" for name in ("memory", "packing")),
]

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)


@parameterized.expand(PAGES)
def test_the_python_blocks_of_a_page_run_in_order(page):
    blocks = python_blocks((ROOT / page).read_text())
    assert blocks
    Path("page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py")


@pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))
def test_the_first_example_of_several_methods_is_right_in_a_default_module(monkeypatch):
    page = (ROOT / "docs/guides/models.md").read_text()
    parts = page.split("## Several methods")
    Path("page.py").write_text("\n".join(python_blocks(part)[0] for part in parts))
    monkeypatch.setattr("unclone.backends.Runner", ArmRunner, raising=False)
    assert isinstance(runpy.run_path("page.py")["runner"], ArmRunner)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_generation_gives_the_tokens_of_transformers():
    from transformers import LlamaConfig, LlamaForCausalLM

    example = runpy.run_path(str(ROOT / "docs/generate.py"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 200}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.5)).eval()
    expected = example["generate_with_transformers"](model, [5, 9, 33, 7, 21], 20)
    assert len(set(expected)) > 5
    load = Runner if why_unavailable() else ArmRunner
    assert example["generate"](model, [5, 9, 33, 7, 21], 20, load) == expected
