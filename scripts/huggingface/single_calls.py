"""What the kinds share whose file is one `forward` without state."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from unclone.backends.quantization.settings import COSINE, NOISE, TOP1
from unclone.backends.quantization.workload import Run
from unclone.fx_passes.core.compat import pytree
from unclone.scripts.huggingface.kind import Kind, Measuring
from unclone.scripts.huggingface.options import FEATURES, SENTENCES
from unclone.scripts.huggingface.trials import FORWARD, Trial, no_raw_input

# Arguments by name, in the order that the file takes them.
Call = dict[str, Tensor]

_RESULTS = {
    FEATURES: ("features",),
    SENTENCES: ("sentence_embedding",),
    "question-answering": ("start_logits", "end_logits"),
    "object-detection": ("logits", "pred_boxes"),
}
_MEASURES = {FEATURES: COSINE, SENTENCES: COSINE, "object-detection": NOISE}


def main_result(outputs: Any) -> Any:
    if "start_logits" in outputs:
        return outputs.start_logits, outputs.end_logits
    if "pred_boxes" in outputs:
        return outputs.logits, outputs.pred_boxes
    return outputs.logits if "logits" in outputs else outputs[0]


def their_call(model: Any, given: Call) -> list[Tensor]:
    return pytree.tree_leaves(main_result(model(**given, return_dict=True)))


def by_position(run: Run, given: Call) -> list[Tensor]:
    return pytree.tree_leaves(run("forward", *given.values()))


def by_keyword(run: Run, given: Call) -> list[Tensor]:
    return pytree.tree_leaves(run("forward", **given))


def from_raw_input(calls: dict[str, Call], subject: str) -> Trial:
    """Each call is all that a tokenizer or a processor gave."""
    return Trial(calls, their_call, by_keyword, subject)


def without_raw_input(calls: dict[str, Call], size: str, lack: str) -> Trial:
    """The longest input of a model that comes without its tokenizer or its like."""
    return Trial(calls, their_call, by_position, f"{FORWARD} at {size}", [no_raw_input(lack)])


class SingleCallModel(Kind):
    # The short trial's cases, which `wrap` sets.
    calls: dict[str, Call]

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of what `main_result` gives."""
        return _RESULTS.get(self.task, ("logits",))

    def trial(self) -> Trial:
        return Trial(self.calls, their_call, by_position)

    def measuring(self) -> Measuring:
        measure = _MEASURES.get(self.task, TOP1)
        if "classification" in self.task and self.model.config.num_labels == 1:
            measure = NOISE
        return Measuring(
            measure,
            lambda model, given: _compared(their_call(model, given), given, measure),
            lambda run, given: _compared(by_position(run, given), given, measure),
        )


def _compared(results: list[Tensor], given: Call, measure: str) -> list[Tensor]:
    """Without padding. Features are led by their mean, which is what is used as an embedding."""
    outputs = [output.float() for output in results]
    if (mask := given.get("attention_mask")) is not None:
        # The last text of a batch has the most padding.
        outputs = [
            o[:, mask[-1] > 0] if o.dim() == 3 and o.shape[:2] == mask.shape else o for o in outputs
        ]
    if measure != COSINE or outputs[0].dim() < 3:
        return outputs
    features = outputs[0]
    return [features.mean(1) if features.dim() == 3 else features.flatten(2).mean(2), *outputs]
