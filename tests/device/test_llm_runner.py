"""Files from `unclone lower hf:...` in ExecuTorch's own `TextLLMRunner`."""

import runpy
from pathlib import Path

import pytest
import torch

from unclone.scripts.cli import main

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.slow

SLOTS, LETTERS = 128, "abcdefghijklmnopqrstuvwxyz"
chat = runpy.run_path(str(Path(__file__).resolve().parents[2] / "docs/chat.py"))


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Each letter is a token, and no token ends the text."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": len(LETTERS)}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.5, eos_token_id=26)
    built = transformers.LlamaForCausalLM(config).eval()
    built.save_pretrained("model")
    vocabulary = {letter: number for number, letter in enumerate(LETTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save("tokenizer.json")
    return built


def runner_for(*flags):
    lowering = ["lower", "hf:model", "-o", "out.pte", "--logits", "last", "--no-verify"]
    assert main([*lowering, "--max_seq_len", str(SLOTS), *flags]) == 0
    return chat["TextLLMRunner"]("out.pte", "tokenizer.json")


def answer(runner, prompt, most_tokens=-1):
    return "".join(chat["generate"](runner, prompt, most_tokens))


def continued(model, text, count):
    tokens = torch.tensor([list(map(LETTERS.index, text))])
    result = model.generate(tokens, do_sample=False, max_new_tokens=count)
    return "".join(LETTERS[token] for token in result[0, len(text) :])


def test_two_turns_and_then_a_clean_stop_at_the_end_of_the_cache(model):
    runner, prompt = runner_for(), LETTERS * 2
    first = answer(runner, prompt, 12)
    assert first == continued(model, prompt, 12) and len(set(first)) > 3
    # The runner never feeds back the last token of a turn.
    so_far = prompt + first[:-1] + "again"
    assert answer(runner, "again") == continued(model, so_far, SLOTS - len(so_far))
    runner.reset()
    assert answer(runner, prompt, 12) == first


@pytest.mark.version_independent
def test_a_prompt_of_several_calls_and_a_clean_failure_past_the_cache(model):
    runner, prompt = runner_for("--max_prompt_len", "20"), LETTERS * 2
    assert answer(runner, prompt, 12) == continued(model, prompt, 12)
    with pytest.raises(RuntimeError):
        answer(runner, prompt, SLOTS)
    runner.reset()
    assert answer(runner, "fresh", 5) == continued(model, "fresh", 5)


@pytest.mark.long
@pytest.mark.version_independent
def test_the_runner_never_picks_a_token_that_the_model_has_no_logit_for(model):
    tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
    tokenizer.add_special_tokens([f"<{number}>" for number in range(500)])
    tokenizer.save("tokenizer.json")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("model")
    assert answer(runner_for(), LETTERS, 12) == continued(model, LETTERS, 12)
