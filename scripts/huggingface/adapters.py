"""What peft's `save_pretrained` wrote: finding its base, and loading it with peft."""

from __future__ import annotations

from collections import Counter
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts.huggingface import library
from unclone.scripts.huggingface.options import FEATURES, GENERATION, TRANSLATION
from unclone.scripts.wording import cause

# What peft puts before the name of each of the model's layers.
PREFIX = "base_model.model."
_TASKS = {
    "CAUSAL_LM": GENERATION,
    "SEQ_2_SEQ_LM": TRANSLATION,
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": FEATURES,
}
_HEADS = (".classifier.weight", ".score.weight", ".classifier.out_proj.weight")


def _peft() -> Any:
    if not find_spec("peft"):
        raise UncloneError("Adapters need the `hf` extra. Run: pip install peft")
    import peft

    return peft


def read(name: str) -> tuple[Any, dict[str, Tensor]]:
    """Its configuration and its weights."""
    peft = _peft()
    if not library.path_of(name, library.ADAPTER):
        raise UncloneError(
            f"{name} has no {library.ADAPTER}. Give what peft's save_pretrained wrote."
        )
    try:
        return peft.PeftConfig.from_pretrained(name), peft.load_peft_weights(name, device="cpu")
    except Exception as error:
        raise UncloneError(f"Cannot read the adapter {name}: {cause(error)}") from error


def task_of(name: str) -> str | None:
    """None if `name` is no adapter, or does not say."""
    return _TASKS.get((library.settings(name, library.ADAPTER) or {}).get("task_type", ""))


def count_labels(config: Any, name: str) -> None:
    """An adapter stores the head that was trained with it, but not its size."""
    for key, weight in read(name)[1].items():
        if key.endswith(_HEADS) and len(weight) != config.num_labels:
            config.num_labels = len(weight)


def with_adapter(model: nn.Module, name: str) -> Any:
    """As peft runs it. This changes `model`."""
    peft, (config, weights) = _peft(), read(name)
    if config.is_prompt_learning:
        raise UncloneError(f"The adapter {name} is a learned prompt, which hf: cannot export.")
    try:
        adapted = peft.PeftModel.from_pretrained(model, name, torch_device="cpu")
    except Exception as error:
        raise UncloneError(f"The adapter {name} does not fit its base: {cause(error)}") from error
    # peft skips a weight that has no layer, and leaves a layer without a weight as it started.
    needed, taken = (
        peft.get_peft_model_state_dict(adapted, save_embedding_layers=with_tables).keys()
        for with_tables in (False, True)
    )
    if strays := (needed - weights.keys()) | (weights.keys() - taken):
        raise UncloneError(
            f"The adapter {name} does not fit its base: only one of them has {min(strays)}. "
            "Check the base, and --task."
        )
    return adapted.eval().requires_grad_(False)


def merged(model: Any, name: str) -> tuple[Any, set[str]]:
    """`model` with the adapter added to its weights, and the names of those that it replaced."""
    tokenizer, table = library.tokenizer(name), model.get_input_embeddings()
    # As peft's own loader does, for tokens that were added in training.
    is_its_own = tokenizer and tokenizer.name_or_path == name and isinstance(table, nn.Embedding)
    if is_its_own and len(tokenizer) > table.num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    adapted = with_adapter(model, name)
    layers = [one.get_base_layer() for one in adapted.modules() if hasattr(one, "get_base_layer")]
    uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    # Merging into a tied weight would change its other layer too.
    for layer in (one for one in layers if uses[id(getattr(one, "weight", None))] > 1):
        layer.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
    try:
        plain = adapted.merge_and_unload(safe_merge=True)
    except Exception as error:
        raise UncloneError(f"peft cannot merge the adapter {name}: {cause(error)}") from error
    return plain, {key.removeprefix(PREFIX) for key in read(name)[1]}
