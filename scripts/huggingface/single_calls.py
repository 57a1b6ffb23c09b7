"""What the kinds share whose file is one `forward` without state."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from unclone.backends.quantization.settings import COSINE, NOISE, TOP1
from unclone.backends.quantization.workload import Run
from unclone.fx_passes.core.compat import pytree
from unclone.scripts.huggingface.kind import Kind
from unclone.scripts.huggingface.options import FEATURES, SENTENCES
from unclone.scripts.huggingface.trials import FORWARD, HubTrial, no_raw_input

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


def by_keyword(run: Run, given: Call) -> list[Tensor]:
    """For all that a tokenizer or a processor gave."""
    return pytree.tree_leaves(run("forward", **given))


class SingleCallModel(Kind):
    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of what `main_result` gives."""
        return _RESULTS.get(self.task, ("logits",))

    def theirs(self, model: Any, case: Call) -> list[Tensor]:
        return pytree.tree_leaves(main_result(model(**case, return_dict=True)))

    def ours(self, run: Run, case: Call) -> list[Tensor]:
        return pytree.tree_leaves(run("forward", *case.values()))

    def _without_raw_input(self, calls: dict[str, Call], size: str, lack: str) -> HubTrial:
        """The longest input of a model that comes without its tokenizer or its like."""
        return HubTrial(calls, self.theirs, self.ours, f"{FORWARD} at {size}", [no_raw_input(lack)])

    @property
    def classifies(self) -> bool:
        """Whether a sample has one right class."""
        return (
            self.task in ("image-classification", "audio-classification") and self.measure() == TOP1
        )

    def measure(self) -> str:
        is_regression = "classification" in self.task and self.model.config.num_labels == 1
        return NOISE if is_regression else _MEASURES.get(self.task, TOP1)

    def measured(self, results: list[Tensor], case: Call) -> list[Tensor]:
        """Without padding. Features are led by their mean, which is used as an embedding."""
        outputs = [output.float() for output in results]
        if (mask := case.get("attention_mask")) is not None:
            # The last text of a batch has the most padding.
            outputs = [
                one[:, mask[-1] > 0] if one.dim() == 3 and one.shape[:2] == mask.shape else one
                for one in outputs
            ]
        if self.measure() != COSINE or (first := outputs[0]).dim() < 3:
            return outputs
        return [first.mean(1) if first.dim() == 3 else first.flatten(2).mean(2), *outputs]
