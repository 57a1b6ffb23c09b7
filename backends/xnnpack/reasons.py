"""Why an instruction of a finished program runs on a portable kernel, as far as the file shows."""

from __future__ import annotations

from unclone.backends import pte
from unclone.backends.pte import calls
from unclone.backends.pte.xnnpack_operators import BACKEND
from unclone.backends.xnnpack.copy_config import DELEGATED_KINDS
from unclone.backends.xnnpack.faults import MOST_DIMS
from unclone.fx_passes.core import facts

_LIMITS = {
    "addmm mm linear": "XNNPACK needs a stored weight, and ignores `alpha` and `beta`",
    "avg_pool2d": "XNNPACK has no `ceil_mode`, and counts no padding",
    "cat": "XNNPACK joins two or more different tensors",
    "clone _to_copy copy_": "a plain copy is no faster in a delegate",
    "constant_pad_nd": "XNNPACK pads by fixed amounts only",
    "convolution": "XNNPACK needs a stored weight, and one or two spatial dimensions",
    "max max_pool2d_with_indices": "XNNPACK gives no indices, and pools over images only",
    "mean": "XNNPACK averages over the height and width of an image only",
    "native_layer_norm native_group_norm _native_batch_norm_legit": "XNNPACK has no such norm, and "
    "unclone spells one out only in float32, where that is faster",
    "pow": "XNNPACK only squares",
    "slice": "XNNPACK slices at fixed places of a static shape, with a step of 1",
    "_softmax": "XNNPACK takes it over the last dimension only",
    "view unsqueeze": "XNNPACK reshapes with one dynamic size at most",
    "add sub mul div clamp": "XNNPACK takes it on tensors of one dtype, without options",
}
_LIMIT_OF = {kind: reason for kinds, reason in _LIMITS.items() for kind in kinds.split()}


def why_portable(method: pte.Method, call: calls.Decoded) -> str:
    kind = facts.kind_of(*call.op.partition(".")[::2])
    indices = [*calls.tensors_read(method, call), *calls.tensors_written(method, call)]
    tensors = list(map(method.tensor, indices))
    other_dtypes = sorted({tensor.dtype for tensor in tensors} - {"float32", "float16"})
    if not any(delegate.backend == BACKEND for delegate in method.delegates):
        return "this method has no XNNPACK delegate"
    if "quantize" in kind:
        return "it is no part of a quantized pattern that XNNPACK takes"
    if kind not in DELEGATED_KINDS:
        return _LIMIT_OF.get(kind, "XNNPACK has no such operator")
    if other_dtypes:
        return f"XNNPACK does not take it in {other_dtypes[0]}"
    if any(len(tensor.shape) > MOST_DIMS for tensor in tensors):
        return f"XNNPACK has at most {MOST_DIMS} dimensions"
    if not all(tensor.nbytes for tensor in tensors):
        return "XNNPACK takes no empty tensor"
    return _LIMIT_OF.get(kind, "the partitioner left it out")
