"""The manual's C++ example of a cache that the app owns, on Arm."""

from pathlib import Path

import pytest
import torch
from arm_host import compile_for_arm, run_on_arm, why_unavailable

from unclone.backends import Runner
from unclone.scripts.cli import main

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.version_independent,
    pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable())),
]

SOURCE = Path(__file__).resolve().parents[2] / "docs/cpp/conversations.cpp"
PROMPT = torch.randint(50, (70,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("conversations")
    compile_for_arm(SOURCE, made / "app")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).save_pretrained(made)
    lowering = ["lower", f"hf:{made}", "--max_seq_len", "256", "--logits", "last", "--caller_cache"]
    assert main([*lowering, "-o", str(made / "float.pte")]) == 0
    assert main([*lowering, "-o", str(made / "int8.pte"), "--cache_dtype", "int8"]) == 0
    return made


def app(folder, program, saved, *tokens):
    return run_on_arm(folder / "app", folder / program, folder / saved, *tokens)


def expected_lines(next_token):
    def continued(start, count):
        tokens = [*PROMPT, start]
        for _ in range(count):
            tokens.append(next_token(tokens))
        return tokens[-count:]

    first = continued(1, 8)
    turns = {"first": first[:4], "second": continued(2, 4), "first goes on": first[4:]}
    turns["first, rewound"] = continued(3, 4)
    assert len({tuple(tokens) for tokens in turns.values()}) == 4
    return [f"{name}: {' '.join(map(str, tokens))}" for name, tokens in turns.items()]


def test_it_saves_resumes_in_a_new_process_and_rewinds(folder):
    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    expected = expected_lines(lambda text: int(model(torch.tensor([text])).logits[0, -1].argmax()))
    assert app(folder, "float.pte", "saved", *PROMPT).stdout.splitlines() == expected
    assert app(folder, "float.pte", "saved").stdout.splitlines() == expected


def test_it_reads_what_python_saved_and_refuses_what_does_not_fit(folder):
    runner = Runner(folder / "int8.pte")

    def next_token(text):
        return int(runner(torch.tensor([text]), torch.arange(len(text))).argmax())

    expected = expected_lines(next_token)
    runner.cache.save(saved := folder / "from python", len(PROMPT))
    assert app(folder, "int8.pte", saved).stdout.splitlines() == expected
    assert "belongs to another program" in app(folder, "float.pte", saved).stderr
    saved.write_bytes(saved.read_bytes()[:-1])
    refused = app(folder, "int8.pte", saved)
    assert (refused.returncode, refused.stdout) == (1, "") and "cut short" in refused.stderr
