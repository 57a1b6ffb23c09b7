"""Lets a file be called with what a tokenizer or a processor gives. A .pte has no input names."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from unclone.backends import pte
from unclone.fx_passes.core.errors import UncloneError

# A constant method, whose result is `InputNames` as JSON.
NAMES_METHOD = "get_input_keywords"


class Implied(NamedTuple):
    """A keyword that follows from a method's first input.

    A method that takes it gets this if it is left out. Any other method is right only for this.
    """

    # `value` throughout; 0, 1, 2 and so on; 1 but where the token is `value`; or of no effect.
    kind: Literal["constant", "positions", "unpadded", "unused"]
    value: int = 0

    def made_for(self, tokens: Tensor) -> Tensor:
        if self.kind == "positions":
            return torch.arange(tokens.shape[-1])
        if self.kind == "unpadded":
            return (tokens != self.value).long()
        return torch.full_like(tokens, self.value)

    def allows(self, given: Any, first: Tensor) -> bool:
        if self.kind == "constant":
            return bool((torch.as_tensor(given) == self.value).all())
        is_unused = self.kind == "unused"
        return is_unused or torch.equal(torch.as_tensor(given).long(), self.made_for(first))


@dataclass(frozen=True)
class InputNames:
    methods: dict[str, list[str]]
    implied: dict[str, Implied] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @staticmethod
    def of(methods: Mapping[str, pte.Method]) -> InputNames:
        """What a file with these methods says of its inputs, which may be nothing."""
        if (method := methods.get(NAMES_METHOD)) is None:
            return InputNames({})
        try:
            found = json.loads(str(method.values[method.outputs[0]]))
            implied = {name: Implied(*rule) for name, rule in found["implied"].items()}
            return InputNames(dict(found["methods"]), implied)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise UncloneError(f"The file's {NAMES_METHOD} is not as unclone writes it.") from None

    def in_order(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The method's inputs. Another method's keywords are passed over, as CLIP's must be."""
        names = self.methods[method]
        takes = f"Method {method!r} takes {', '.join(names)}"
        given = dict(zip(names, args, strict=False))
        if len(args) > len(names) or given.keys() & kwargs.keys():
            raise UncloneError(f"{takes}. Give each of them once.")
        given |= kwargs
        if missing := [name for name in names if name not in given and name not in self.implied]:
            raise UncloneError(f"{takes}, but {missing[0]} is missing.")
        if not isinstance(first := given[names[0]], Tensor):
            raise UncloneError(
                f"Input {names[0]!r} must be a tensor, not {type(first).__name__}. "
                'Ask a tokenizer or a processor for return_tensors="pt".'
            )
        known = {name for own in self.methods.values() for name in own}
        for name in (name for name in given if name not in known):
            if name not in self.implied:
                raise UncloneError(f"{takes}, and no {name}.")
            if not self.implied[name].allows(given[name], first):
                raise UncloneError(
                    f"{takes}. This {name} would change the result, and the file has no input "
                    "for it. Give one text or image at a time, without padding."
                )
        return [given[n] if n in given else self.implied[n].made_for(first) for n in names]
