"""The names that released programs may use. None may ever leave this list."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
from parameterized import parameterized

pytestmark = pytest.mark.version_independent

ROOT = Path(__file__).resolve().parents[1]
NAMES = {
    "unclone.backends": """
        ArenaPlanner AtenCopyConfig CopyAwarePartitioner CopyConfig DelegateFaultWarning
        DonationWarning JoinPartitions Lowered PARTITIONER_CONFIGS PlannerWarning Report Runner
        SharedStateWarning UncloneError check_export export_recipe lower lower_verified
        separate_packed_weights QuantizationWarning lower_quantized measure_loss Cache
        SlowKernelWarning""",
    "unclone.backends.checker": "Finding capture_intent check",
    "unclone.backends.memory.packing": "Extent Item most_live pack",
    "unclone.backends.pte": "InvalidProgram clear_counters_first",
    "unclone.backends.stock": "lower_stock",
    "unclone.backends.testing": "Call assert_matches_eager assert_within_budget",
    "unclone.backends.verify": "Mismatch verify",
    "unclone.fx_passes": """
        Decision DonationWarning FoldConstants MergeChains Record RemoveBroadcasts RemoveClones
        RemoveCopies RemoveIdentities RewriteAttention RewriteUpdates UncloneError prepare
        recurrent_loops exportable_libraries""",
    "unclone.scripts.cli": "main",
    "unclone.scripts.examples": "minilm shufflenet streaming",
    "unclone.scripts.huggingface": "Decoder",
}
PINNED = {(module, name) for module, names in NAMES.items() for name in names.split()}
KEYWORDS = {
    ("unclone.backends", "lower"): """
        program backend fallback processor weight_growth
        donate strict_donation exact constant_methods partitioners transform_passes
        compile_config backend_config generate_etrecord progress store_zero_state in_place_kernels
        keep_portable fit quantized_io cache_dtype rolling_cache caller_cache share_state
        allow_training max_data_size""",
    ("unclone.backends", "lower_quantized"): "program samples measure max_error",
    ("unclone.backends", "measure_loss"): "lowered float_program samples measure quantized",
    ("unclone.backends", "ArenaPlanner"): """
        alloc_graph_input alloc_graph_output alloc_mutable_buffers share_mutable_buffers alignment
        memory_map store_zero_state in_place_kernels record""",
    ("unclone.backends.memory.packing", "pack"): "items alignment effort",
    ("unclone.fx_passes", "RemoveCopies"): "exact constant_buffers record",
}


@parameterized.expand(sorted(PINNED))
def test_a_public_name_keeps_its_path(module, name):
    assert getattr(importlib.import_module(module), name)


@parameterized.expand([(*key, words) for key, words in KEYWORDS.items()])
def test_a_public_function_keeps_its_arguments(module, name, words):
    taken = inspect.signature(getattr(importlib.import_module(module), name)).parameters
    assert set(words.split()) <= taken.keys()


def test_every_exported_name_is_pinned_and_in_the_manual():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/reference/api.md").read_text()))
    for module in ("unclone.backends", "unclone.fx_passes"):
        assert set(importlib.import_module(module).__all__) == set(NAMES[module].split())
    assert {name for _, name in PINNED} - {"main"} <= listed


def test_whatever_the_manual_imports_is_pinned():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("docs/**/*.py")]
    text = "\n".join(page.read_text() for page in pages)
    found = re.findall(r"^from (unclone\S*) import (.*)", text, re.M)
    imported = {(module, name) for module, names in found for name in names.split(", ")}
    assert imported and imported <= PINNED
