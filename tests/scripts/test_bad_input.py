import functools
import io
import pickle
from pathlib import Path

import pytest
import torch
from parameterized import parameterized

from unclone.backends.stock import lower_stock

pytestmark = pytest.mark.version_independent


def saved(save, value):
    buffer = io.BytesIO()
    save(value, buffer)
    return buffer.getvalue()


@functools.cache
def program():
    layer = torch.nn.Linear(4, 4)
    torch.nn.init.constant_(layer.weight, 1.0)
    return torch.export.export(layer, (torch.ones(1, 4),))


def pt2():
    return saved(torch.export.save, program())


@functools.cache
def pte():
    return lower_stock(program(), backend="portable").buffer


def with_other_weights():
    return pt2().replace(b"\0\0\x80\x3f" * 16, b"\0\0\x80\x40" * 16)


def with_unknown_operator():
    library = torch.library.Library("unclone_test", "FRAGMENT")
    library.define("absent(Tensor x) -> Tensor")
    library.impl("absent", torch.clone, "CompositeExplicitAutograd")
    module = type(
        "Model", (torch.nn.Module,), {"forward": lambda _, x: torch.ops.unclone_test.absent(x)}
    )
    return saved(torch.export.save, torch.export.export(module(), (torch.ones(1),)))


class TestBadInput:
    @parameterized.expand(
        [
            ("empty", lambda: b"", "is empty"),
            ("truncated", lambda: pt2()[:-100], "truncated"),
            ("damaged_weights", with_other_weights, "damaged"),
            ("text", lambda: b"hello", "not a .pt2"),
            ("state_dict", lambda: saved(torch.save, {"w": torch.ones(1)}), "state dict"),
            ("pickle", lambda: pickle.dumps({}), "state dict"),
            ("pte", pte, "already lowered"),
            ("lfs_pointer", lambda: b"version https://git-lfs.github.com/spec/v1\n", "lfs pull"),
        ]
    )
    def test_pt2(self, _, content, cause):
        Path("model.pt2").write_bytes(content())
        message = self.unclone.fails("lower", "model.pt2", "-o", "out.pte")
        assert cause in message and "model.pt2" in message and message.count("\n") == 1

    @parameterized.expand(
        [
            ("absent.pt2", "absent.pt2 does not exist"),
            (".", "is a folder"),
            ("absent.py:build", "absent.py does not exist"),
            ("models.py", "models.py:NAME"),
            ("models.py:absent", "no function absent. It has: wrap, small"),
            ("absent.module:build", "no module absent"),
            ("models.py:raises", r"`): ValueError: no [red]weights\x1b[2J here"),
            ("models.py:raises", "at models.py:83 (`raise ValueError("),
            ("models.py:only_module", "returned (ReLU)"),
            ("models.py:branches_on_data", "torch.export failed at models.py:79"),
            ("models.py:no_kernel", "view"),
            ("hf:./absent", "neither a folder nor a hub name"),
            ("hf:.", "no config.json"),
        ]
    )
    def test_model(self, model, cause):
        message = self.unclone.fails("lower", model, "-o", "out.pte")
        assert cause in message and len(message) < 700

    @parameterized.expand(
        [
            ("syntax", b"def build(:\n", "at bad.py:1: SyntaxError"),
            (
                "import",
                b"\nimport absent_package\n",
                "bad.py:2 (`import absent_package`): ModuleNot",
            ),
            ("exit", b"raise SystemExit(0)\n", "__main__"),
            ("utf_16", "x = 1\n".encode("utf-16"), "UTF-8"),
        ]
    )
    def test_python_file(self, _, content, cause):
        Path("bad.py").write_bytes(content)
        assert cause in self.unclone.fails("lower", "bad.py:build", "-o", "out.pte")

    @parameterized.expand(
        [
            ("-o absent/out.pte", "no folder absent"),
            ("-o .", "is a folder"),
            ("-o models.py", "the model itself"),
            ("-o out.pte --report out.pte", "two outputs"),
            ("-o out.pte --html models.py/page.html", "no folder"),
            ("-o out.pte --logits last", "only to hf:"),
            ("-o out.pte --max-arena lots", "not a size"),
        ]
    )
    def test_options_are_checked_before_the_model_is_loaded(self, options, cause):
        assert cause in self.unclone.fails("lower", "models.py:raises", *options.split())

    @parameterized.expand([("absent",), ("7",)])
    def test_unknown_donation(self, name):
        message = self.unclone.fails("lower", "models.py:small", "-o", "out.pte", "--donate", name)
        assert name in message and "x" in message

    def test_operator_that_is_not_registered(self):
        Path("model.pt2").write_bytes(with_unknown_operator())
        assert "unclone_test::absent" in self.unclone.fails("lower", "model.pt2", "-o", "out.pte")

    def test_verbose_shows_the_traceback(self):
        assert "Traceback" in self.unclone("explain", "models.py:raises", "--verbose").err

    @parameterized.expand(
        (command, content, cause)
        for command in ("inspect", "check")
        for content, cause in [
            (lambda: b"", "empty"),
            (lambda: pte()[:200], "truncated"),
            (pt2, "unclone lower"),
        ]
    )
    def test_pte(self, command, content, cause):
        Path("model.pte").write_bytes(content())
        assert cause in self.unclone.fails(command, "model.pte")
