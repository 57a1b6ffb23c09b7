import pytest
import torch

from unclone.backends import UncloneError
from unclone.backends.memory.late_graphs import keywords_for

aten = torch.ops.aten


def test_an_out_variant_gets_every_keyword_that_means_something():
    assert keywords_for(aten.div.out_mode, {"rounding_mode": "floor"}) == {"rounding_mode": "floor"}
    assert keywords_for(aten.sum.IntList_out, {"dtype": torch.half}) == {"dtype": torch.half}
    assert keywords_for(aten.full.out, {"dtype": torch.half, "pin_memory": False}) == {}
    with pytest.raises(UncloneError, match="rounding_mode"):
        keywords_for(aten.div.out, {"rounding_mode": "floor"})
