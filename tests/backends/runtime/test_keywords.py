"""A file that names its inputs takes what a tokenizer or a processor gives."""

import functools

import pytest
import torch
from parameterized import parameterized

from unclone.backends import Runner, UncloneError, lower
from unclone.backends.runtime.keywords import NAMES_METHOD, Implied, InputNames

TOKENS = torch.tensor([[5, 7, 0]])
ONES, ZEROS = torch.ones_like(TOKENS), torch.zeros_like(TOKENS)
IMPLIED = {
    "mask": Implied("unpadded", 0),
    "at": Implied("positions"),
    "segments": Implied("constant", 0),
    "offsets": Implied("unused"),
    "unpadded": Implied("unpadded", 0),
}


class Model(torch.nn.Module):
    def forward(self, tokens, mask, at):
        return tokens + 100 * mask + 1000 * at


@functools.cache
def lowered(names=True):
    program = torch.export.export(Model(), (TOKENS, ONES, torch.arange(3)))
    text = InputNames({"forward": ["tokens", "mask", "at"], "other": ["pixels"]}, IMPLIED).to_json()
    facts = {NAMES_METHOD: text if names is True else names} if names else None
    return lower(program, backend="portable", constant_methods=facts)


class TestKeywords:
    @parameterized.expand(
        [
            ((), {"at": ZEROS[0], "mask": ONES, "tokens": TOKENS}, [105, 107, 100]),
            ((TOKENS, ZEROS), {"at": ONES[0]}, [1005, 1007, 1000]),
            ((), {"tokens": TOKENS}, [105, 1107, 2000]),
            ((TOKENS,), {"segments": ZEROS, "offsets": ONES, "pixels": ONES}, [105, 1107, 2000]),
            ((TOKENS,), {"unpadded": TOKENS > 0}, [105, 1107, 2000]),
        ]
    )
    def test_taken(self, args, kwargs, expected):
        for program in (lowered(), lowered().buffer):
            assert Runner(program)(*args, **kwargs).tolist() == [expected]

    @parameterized.expand(
        [
            ((), {"mask": ONES}, "tokens is missing"),
            ((TOKENS,), {"tokens": TOKENS}, "each of them once"),
            ((TOKENS,) * 4, {"segments": ZEROS}, "each of them once"),
            ((TOKENS,), {"masks": ONES}, "and no masks"),
            ((TOKENS,), {"segments": ONES}, "segments would change the result"),
            ((TOKENS,), {"unpadded": ONES}, "unpadded would change the result"),
            ((), {"tokens": [5, 7, 0]}, "return_tensors"),
            ((), {"tokens": TOKENS, "mask": ONES.float()}, "Input 'mask' is torch.float32"),
        ]
    )
    def test_refused(self, args, kwargs, cause):
        with pytest.raises(UncloneError, match=cause):
            Runner(lowered().buffer)(*args, **kwargs)

    def test_a_file_without_names(self):
        with pytest.raises(UncloneError, match="does not name its inputs"):
            Runner(lowered(None).buffer)(tokens=TOKENS)

    def test_damaged_names(self):
        with pytest.raises(UncloneError, match="is not as unclone writes it"):
            Runner(lowered('{"methods": 3}').buffer)
