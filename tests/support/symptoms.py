"""How a fault of stock ExecuTorch shows, so that a typo or a changed API cannot pass for it."""

import contextlib
import re

import pytest

WRONG_VALUES = r"^AssertionError: (Tensor-likes|Scalars) are not (close|equal)"
WRONG_SHAPE = r"^AssertionError: The values for attribute 'shape' do not match"
WRONG_DTYPE = r"^AssertionError: The values for attribute 'dtype' do not match"
DOES_NOT_LOAD = r"^UncloneError: The runtime cannot load"


def kernel_fails(name):
    """It refuses its arguments. ExecuTorch 1.5 gives only the error's number."""
    return rf"^CallFailed: .* error 0x12($|: .*{re.escape(name)})"


@contextlib.contextmanager
def shows(symptom):
    """`symptom` is a pattern for the error's type and message."""
    with pytest.raises(Exception) as caught:
        yield
    said = f"{caught.type.__name__}: {caught.value}"
    assert re.search(symptom, said, re.DOTALL), f"Another symptom: {' '.join(said.split())[:230]}"
