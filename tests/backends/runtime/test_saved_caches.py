"""What a saved cache holds, what is refused, and how its file is written."""

import os
import stat
from pathlib import Path
from unittest import mock

import pytest
import torch
from attention_cases import steps
from cache_cases import (
    CASES,
    CUTS,
    FORMAT_1,
    REFUSED,
    after,
    counting,
    one_at_a_time,
    two_data_files,
)
from parameterized import parameterized

from unclone.backends import Runner, UncloneError, lower

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

SAVED = Path("saved")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(runner, tokens):
    runner.cache.save(SAVED, tokens)
    return SAVED.read_bytes()


@parameterized.expand(CUTS)
def test_it_holds_nothing_of_later_tokens_and_resumes(name, seen, tokens):
    one, other = after(name, seen), after(name, tokens)
    for x, at in one_at_a_time(seen)[tokens:]:
        other(x.exp(), at)
    assert saved(one, None) != saved(other, None)
    assert saved(one, tokens) == saved(other, tokens)
    resumed = after(name, 0)
    resumed.cache, position = resumed.load_cache(SAVED)
    (given,) = steps([(position, 1)])
    assert position == tokens and torch.equal(resumed(*given), one(*given))


@pytest.mark.long
def test_a_language_model_keeps_nothing_of_an_earlier_text():
    transformers = pytest.importorskip("transformers")
    from unclone.scripts.huggingface import Decoder

    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "use_sliding_window": True}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes, **layers, **heads))
    decoder = Decoder(model.eval().requires_grad_(False), 256)
    program = torch.export.export(decoder, (torch.tensor([[1]]), torch.tensor([0])))
    options = {"cache_dtype": "int8", "rolling_cache": True, "caller_cache": True}
    runner = Runner(lowered := lower(program, backend="portable", **options))
    assert {cache.rolls for cache in lowered.caches} == {True, False}

    def saved_after(earlier):
        runner.cache = runner.new_cache()
        for text in ([earlier] * 70, [3, 4, 5] + [earlier] * 5):
            for at, token in enumerate(text):
                runner(torch.tensor([[token]]), torch.tensor([at]))
        return saved(runner, 3)

    assert saved_after(7) == saved_after(9)


def test_a_rolling_cache_does_not_claim_what_later_tokens_displaced():
    runner = after("rolling", 100)
    runner.cache.save(SAVED, 3)
    runner.cache, _ = runner.load_cache(SAVED)
    with pytest.raises(UncloneError, match="rolling cache"):
        runner(*steps([(3, 1)])[0])


@parameterized.expand(REFUSED)
def test_a_count_that_the_state_does_not_have_is_refused(name, seen, tokens, cause):
    runner, model = after(name, seen), CASES[name][0]()
    with pytest.raises(UncloneError, match=f"Cannot save {tokens} tokens: .*{cause}"):
        runner.cache.save(SAVED, tokens)
    assert not os.listdir()
    runner.cache.save(SAVED)
    runner.cache, position = runner.load_cache(SAVED)
    *_, expected = (model(*given) for given in one_at_a_time(seen + 1))
    assert position is None
    torch.testing.assert_close(runner(*one_at_a_time(seen + 1)[-1]), expected)


@parameterized.expand([(-1,), (1.0,), (True,)])
def test_what_is_no_count_is_refused(tokens):
    with pytest.raises(UncloneError, match="whole number"):
        after("float", 1).cache.save(SAVED, tokens)


def test_any_damage_is_noticed():
    runner = after("counting", 3)
    data = saved(runner, 3)
    places = [*range(80), *range(80, len(data), 97), *range(len(data) - 8, len(data))]
    flipped = [
        data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :] for at in places for bits in (3, 128)
    ]
    for damaged in [*flipped, *(data[:at] for at in places), data + b"\0"]:
        SAVED.write_bytes(damaged)
        with pytest.raises(UncloneError, match="damaged|not a saved cache|another|format"):
            runner.load_cache(SAVED)
    SAVED.write_bytes(data[:8] + b"\3" + data[9:])
    with pytest.raises(UncloneError, match="format 3. Update unclone"):
        runner.load_cache(SAVED)


def test_other_weights_are_noticed(tmp_path):
    own, other = two_data_files(tmp_path)
    one, same, changed = (after("weights_apart", 3, path) for path in (own, own, other))
    one.cache.save(SAVED, 3)
    assert same.load_cache(SAVED)[1] == 3
    for runner, cause in ((changed, "another .ptd"), (after("float", 0), "another .pte")):
        with pytest.raises(UncloneError, match=cause):
            runner.load_cache(SAVED)
        runner.cache = one.cache
        with pytest.raises(UncloneError, match="belongs to another"):
            runner(*one_at_a_time(1)[0])


@parameterized.expand([(None, 0o600), (0o600, 0o600), (0o640, 0o640)])
def test_it_is_private_unless_its_owner_has_shared_it(before, expected):
    if before:
        SAVED.touch()
        SAVED.chmod(before)
    after("float", 1).cache.save(SAVED, 1)
    assert stat.S_IMODE(SAVED.stat().st_mode) == expected


def test_a_link_is_followed():
    Path("target").write_bytes(b"earlier")
    SAVED.symlink_to("target")
    assert saved(after("float", 1), 1) == Path("target").read_bytes() and SAVED.is_symlink()


def test_it_is_on_disk_before_it_replaces_the_earlier_file():
    runner, synced = after("float", 1), []
    size = len(saved(runner, 1))
    SAVED.write_bytes(b"earlier")

    def fsync(descriptor):
        status = os.fstat(descriptor)
        synced.append((stat.S_ISDIR(status.st_mode) or status.st_size, SAVED.stat().st_size))

    with mock.patch("os.fsync", fsync):
        runner.cache.save(SAVED, 1)
    assert synced == [(size, len(b"earlier")), (True, size)]


@parameterized.expand(["tempfile.mkstemp", "os.chmod", "os.fsync", "os.replace"])
def test_a_failed_save_keeps_the_earlier_file(step):
    runner = after("float", 1)
    SAVED.write_bytes(b"earlier")
    refused = pytest.raises(UncloneError, match="Cannot write saved: No space")
    with mock.patch(step, side_effect=OSError(28, "No space")), refused:
        runner.cache.save(SAVED, 1)
    assert [path.read_bytes() for path in Path().iterdir()] == [b"earlier"]


def test_what_the_first_release_saved_still_loads():
    runner, model = Runner(FORMAT_1 / "program"), counting()
    runner.cache, position = runner.load_cache(FORMAT_1 / "saved")
    *_, expected = (model(*given) for given in one_at_a_time(4))
    assert position == 3
    torch.testing.assert_close(runner(*one_at_a_time(4)[-1]), expected)
    runner.cache.save(SAVED, 4)
    assert runner.load_cache(SAVED)[1] == 4
    SAVED.write_bytes((FORMAT_1 / "saved").read_bytes()[:-1])
    with pytest.raises(UncloneError, match="cut short"):
        runner.load_cache(SAVED)
