"""Rules for the source that ruff and import-linter cannot express."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

pytestmark = pytest.mark.version_independent

ROOT = Path(__file__).resolve().parents[1]
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in ("fx_passes", "backends", "scripts")
    for path in (ROOT / folder).rglob("*.py")
    if "benchmarks" not in path.parts
}


def test_only_compat_spells_the_keys_of_torchs_and_executorchs_metadata():
    """`val` is torch's documented key. The checker may not import compat."""
    key = re.compile(
        r"""\.meta(?:\[|\.get\(|\.pop\()"(?!val")|"(?!val")\w+" (?:not )?in \w+\.meta"""
    )
    spelling = {name for name, text in SOURCES.items() if key.search(text)}
    assert spelling == {"backends/checker/capture.py"}


def test_no_two_classes_share_a_name():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert len(names) > 50
    assert [name for name, count in names.items() if count > 1] == []
