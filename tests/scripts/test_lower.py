import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from installed_package import write_model_on_a_package
from parameterized import parameterized

from unclone.backends.pte.stats import inspect_pte
from unclone.backends.runtime.runner import Runner
from unclone.backends.xnnpack.guards import faults

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]


def test_writes_a_verified_program_and_its_report(unclone):
    out = unclone.succeeds("lower", "models.py:small", "-o", "out.pte", "--report", "out.json")
    assert "Matches the original over 4 calls" in out
    torch.testing.assert_close(Runner("out.pte")(torch.ones(4))[0], torch.full((4,), 2.0).sin())
    report = json.loads(Path("out.json").read_text())
    assert report["format_version"] == 1
    assert report["stats"]["file_size"] == Path("out.pte").stat().st_size
    assert {"removed", "kept"} <= {decision["action"] for decision in report["decisions"]}
    operators = report["stats"]["kernels"]["portable"]
    assert "aten::sin.out" in operators and "aten::sin.out" not in out


def test_a_backend_that_cannot_run_here_is_said_not_to_have_run(unclone):
    out = unclone.succeeds("lower", "models.py:small", "-o", "out.pte", "--backend", "coreml")
    said = " ".join(out.split())
    assert "Core ML cannot run on this machine, so the file was not run" in said
    assert "Matches" not in said and b"CoreMLBackend" in Path("out.pte").read_bytes()


def test_a_flag_that_does_not_suit_the_backend_is_refused_before_the_model_is_loaded(unclone):
    flags = "--backend", "vulkan", "--quantize", "int8"
    assert "does not suit Vulkan" in unclone.fails(
        "lower", "models.py:raises", "-o", "out.pte", *flags
    )


def test_compare_shows_both_sides(unclone):
    out = unclone.succeeds(
        "lower", "unclone.scripts.examples:streaming", "-o", "out.pte", "--compare"
    )
    for row in ("Instructions", "Delegate calls", "Bytes copied", "Arena", "File size", "Latency"):
        assert row in out
    assert "stock" in out and "n/a" not in out


def test_ours_is_written_when_stock_fails(unclone):
    out = unclone.succeeds(
        "lower",
        "models.py:twice",
        "-o",
        "out.pte",
        "--backend",
        "xnnpack",
        "--compare",
        "--html",
        "out.html",
    )
    assert "Stock ExecuTorch cannot lower this model" in out
    assert "Latency" in Path("out.html").read_text()
    assert [y.tolist() for y in Runner("out.pte")(torch.ones(4))] == [[2] * 4] * 2


class TestForms:
    @parameterized.expand(
        [("models.py:dynamic",), ("models.py:keywords",), ("models.py:programs",)]
    )
    def test_function(self, model):
        assert "Matches" in self.unclone.succeeds("lower", model, "-o", "out.pte", "--exact")

    def test_module_in_the_current_folder(self):
        Path("models.py").rename("local_models.py")
        self.unclone.succeeds("lower", "local_models:summed", "-o", "out.pte")

    def test_file_from_windows(self):
        text = Path("models.py").read_text().replace("\n", "\r\n")
        Path("my model.PY").write_bytes(text.encode("utf-8-sig"))
        self.unclone.succeeds("lower", "my model.PY:summed", "-o", "out.pte")

    def test_pt2_without_example_inputs(self):
        program = torch.export.export(torch.nn.Embedding(3, 2), (torch.tensor([[0, 2]]),))
        program.example_inputs = None
        torch.export.save(program, "model.pt2")
        assert "Matches" in self.unclone.succeeds("lower", "model.pt2", "-o", "out.pte")


class TestOptions:
    @parameterized.expand([("x",), ("1",)])
    def test_donation(self, name):
        out = self.unclone.succeeds(
            "lower",
            "models.py:keywords",
            "-o",
            "out.pte",
            "--donate",
            name,
            "--backend",
            "portable",
        )
        assert "Donated input" in out and "holds output 0" in out

    def test_unusable_donation_warns_or_fails(self):
        arguments = ("lower", "models.py:summed", "-o", "out.pte", "--donate", "x")
        result = self.unclone(*arguments)
        assert result.status == 0 and result.err.startswith("unclone: warning:")
        assert "float32" in self.unclone.fails(*arguments, "--strict-donation")

    @parameterized.expand(
        [("--max-copies", "0"), ("--max-copied-bytes", "15"), ("--max-arena", "0.001KiB")]
    )
    def test_over_budget(self, flag, limit):
        message = self.unclone.fails(
            "lower", "models.py:small", "-o", "out.pte", "--backend", "portable", flag, limit
        )
        assert "over the budget" in message and "models.py:14" in message

    def test_within_budget(self):
        self.unclone.succeeds("lower", "models.py:small", "-o", "out.pte", "--max-arena", "1MB")

    def test_mismatch_writes_nothing_unless_verification_is_off(self):
        arguments = ("lower", "models.py:hidden_state", "-o", "out.pte", "--report", "out.json")
        message = self.unclone.fails(*arguments)
        assert "does not match" in message and "buffers" in message
        assert "Not run" in self.unclone.succeeds(*arguments, "--no-verify")

    def test_shared_state_is_refused_unless_asked_for(self):
        arguments = ("lower", "models.py:shared", "-o", "out.pte")
        assert "--share-state" in self.unclone.fails(*arguments)
        result = self.unclone(*arguments, "--share-state")
        assert result.status == 0 and "share_memory_arenas" in result.err

    def test_zero_state_is_stored_only_on_request(self):
        sizes = []
        for flags in ((), ("--store-zero-state",)):
            self.unclone.succeeds("lower", "models.py:cache", "-o", "out.pte", *flags)
            sizes.append(Path("out.pte").stat().st_size)
        assert sizes[0] < 2048 * 4 * 4 < sizes[1]

    def test_no_in_place_kernels(self):
        arguments = ("lower", "models.py:keywords", "-o", "out.pte", "--report", "out.json")
        for flags in ([], ["--no-in-place-kernels"]):
            self.unclone.succeeds(*arguments, *flags)
            assert ('"reused"' in Path("out.json").read_text()) == (not flags)

    def test_a_fault_of_the_delegate_is_worked_around(self):
        arguments = ("lower", "models.py:resized", "-o", "out.pte", "--backend", "xnnpack")
        with mock.patch.dict(faults.GUARDS, clear=True):
            result = self.unclone(*arguments)
            assert result.status == 0 and "Matches the original" in result.out
            assert re.search(
                r"warning: XNNPACK gets aten.upsample\S* at \S*models.py:\d+", result.err
            )
            self.unclone.succeeds(
                *arguments, *re.search(r"(--keep-portable) (\w+)", result.err).groups()
            )

    def test_explain(self):
        out = self.unclone.succeeds("explain", "models.py:small")
        assert "models.py:14" in out and "why:" in out
        assert "x.clone()  # <b>kept</b> & [bold]shown" in out

    def test_explain_sums_up_what_is_in_installed_packages(self):
        write_model_on_a_package()
        out = self.unclone.succeeds("explain", "mine.py:build")
        assert "in your code: 1 (64 B). In installed packages: 3 (192 B)." in out
        assert re.search(r"layers +copy remains +3 +192 B +it rearranges elements", out)
        assert "mine.py:" in out and "layers.py" not in out
        out = self.unclone.succeeds("explain", "mine.py:build", "--all")
        assert out.index("mine.py:") < out.index("(3 times)  layers.py:7")
        out = self.unclone.succeeds("explain", "mine.py:build", "--all", "--top", "1")
        assert "mine.py:" in out and "And 3 more, 192 B." in out


class TestWriting:
    def test_follows_links_and_keeps_permissions(self):
        Path("real.pte").touch(0o640)
        Path("link.pte").symlink_to("real.pte")
        self.unclone.succeeds("lower", "models.py:summed", "-o", "link.pte")
        assert Path("link.pte").is_symlink()
        assert Path("real.pte").stat().st_size and Path("real.pte").stat().st_mode & 0o777 == 0o640

    def test_a_full_disk_spoils_no_output(self, monkeypatch):
        written = []

        def fsync(descriptor):
            written.append(descriptor)
            if len(written) == 2:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        message = self.unclone.fails(
            "lower", "models.py:summed", "-o", "out.pte", "--report", "out.json"
        )
        assert "Cannot write out.json: No space" in message


def test_hides_what_the_model_prints(unclone):
    assert "noise" not in unclone.succeeds("lower", "models.py:noisy", "-o", "out.pte")


@parameterized.expand(
    [
        (["lower", "--help"],),
        (["lower", "absent.pt2", "-o", "out.pte"],),
        (["inspect", "absent.pte"],),
    ]
)
def test_answers_without_importing_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "unclone.scripts", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "argparse" in imported and "torch" not in imported


def test_fit_shows_what_was_tiled_and_its_price(unclone):
    out = unclone.succeeds(
        "lower", "models.py:wide", "-o", "out.pte", "--fit", "32KiB", "--html", "r.html"
    )
    assert inspect_pte(Path("out.pte").read_bytes()).arena <= 32 << 10
    for shown in (out, Path("r.html").read_text()):
        assert re.search(
            r"Tiling takes the arena of forward from 69.0 KiB to .* method memory", shown
        )
        assert "[1, 32, 38, 14], cut along 2" in shown


def test_a_budget_that_cannot_be_reached_writes_nothing(unclone):
    lowering = ("lower", "models.py:wide", "-o", "out.pte", "--fit")
    assert "The smallest arena reached is" in unclone.fails(*lowering, "1KiB")
    assert "is not a size" in unclone.fails(*lowering, "least")
