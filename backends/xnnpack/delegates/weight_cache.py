"""Names each delegate's weights so that XNNPACK's weight cache cannot confuse two layers.

The Android and iOS builds keep one cache of packed weights for the whole process. Its key is the
weight's name followed by the bias's, and ExecuTorch names a tensor by a hash of its bytes. But
packed data also holds scales, the input's zero point, the layout, and for a dynamically quantized
layer a bias that is left out of the key. So a weight at risk gets a name that covers all of that.
Several names can stand for the same bytes, which the file then holds once.

Within one delegate the cache finds a name by the weight's address, so there the same bytes cannot
have two names. A second layer on them gets a bias of its own, or failing that a copy of the weight.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from unclone.backends.pte.xnnpack_operators import DEPTHWISE, Operator, XnnTensor
from unclone.backends.xnnpack.delegates.delegate_data import DelegateData

_TRANSPOSED, _PRODUCT = "ConvTranspose2d", "BatchMatrixMultiply"
_LAYOUT_SETTINGS = ("flags", "groups", "group_input_channels", "group_output_channels")
# A transposed convolution's taps are sorted by the output pixels that they reach.
_TRANSPOSED_SETTINGS = (
    "subsampling_height",
    "subsampling_width",
    "dilation_height",
    "dilation_width",
)
# A trained weight has more different values than this among its first.
_FEW_VALUES, _SAMPLE_BYTES = 16, 256
_AT_RISK = "its weight has a name of its own in XNNPACK's weight cache"
_CONTESTED = f"{_AT_RISK}, since another layer packs the same bytes in another way"


def name_packed_weights(delegates: Sequence[DelegateData]) -> None:
    found = list(map(_PackedWeights, delegates))
    packings: dict[str, set[str]] = defaultdict(set)
    for own in found:
        for weight, layers in own.layers.items():
            packings[weight].update(layers)
    for own in found:
        own.separate({weight for weight in own.layers if len(packings[weight]) > 1})


def _name_for(described: list[Any]) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _weight_of(layer: Operator) -> XnnTensor | None:
    weight = layer.inputs.get("input2_id" if layer.kind == _PRODUCT else "filter_id")
    return weight if weight is not None and weight.is_constant else None


def _only_scales_pixels(layer: Operator) -> bool:
    """A depthwise layer of one tap, without stride or padding, has a kernel of its own."""
    if layer.kind != DEPTHWISE:
        return False
    window = (
        size
        for name, size in layer.settings.items()
        if name.startswith(("kernel_", "subsampling_"))
    )
    padding = (size for name, size in layer.settings.items() if name.startswith("padding"))
    return max(window) == 1 and not any(padding)


def _key_leaves_out_bias(layer: Operator, weight: XnnTensor) -> bool:
    """True where XNNPACK converts the bias or packs it with the scales: it then has no name."""
    bias, given = layer.inputs.get("bias_id"), layer.inputs["input1_id"].dtype
    return bias is not None and given != "qint8" and bias.dtype != weight.dtype


def _type_of_keyed_bias(layer: Operator, weight: XnnTensor) -> str | None:
    """The type of a bias whose name would be part of the key, if the layer can have one."""
    if layer.kind == _PRODUCT:
        return None
    if layer.inputs["input1_id"].dtype == "qint8":
        return "qint32" if weight.dtype == "qint8" else "qcint32"
    return "fp32" if layer.inputs["input1_id"].dtype == weight.dtype == "fp32" else None


class _PackedWeights:
    def __init__(self, delegate: DelegateData) -> None:
        self._delegate, self.name, self.data = delegate, delegate.name, delegate.data
        # By the weight's name, and then by the name that covers how it is packed.
        self.layers: dict[str, dict[str, list[Operator]]] = defaultdict(lambda: defaultdict(list))
        for layer in delegate.graph.operators:
            if (weight := _weight_of(layer)) and self.name(weight):
                self.layers[self.name(weight)][self._packed_name(layer, weight)].append(layer)

    def separate(self, contested: set[str]) -> None:
        """The file packs the `contested` weights in several ways."""
        names = {}
        reasons: dict[str, list[Operator]] = defaultdict(list)
        for weight, packings in self.layers.items():
            if weight in contested or self._another_file_may_differ(weight):
                (names[weight], first), *others = packings.items()
                reasons[_CONTESTED if weight in contested else _AT_RISK] += first
                for name, layers in others:
                    for layer in layers:
                        self._set_apart(layer, name)
        # Rename every use, since another constant with these bytes may lie at the same address.
        self._delegate.rename(names)
        for reason, layers in reasons.items():
            self._delegate.note(layers, reason)

    def _packed_name(self, layer: Operator, weight: XnnTensor) -> str:
        """A hash of all that affects the packed data, except a bias that is in the key anyway."""
        settings = _LAYOUT_SETTINGS + (_TRANSPOSED_SETTINGS if layer.kind == _TRANSPOSED else ())
        described: list[Any] = [self.name(weight), weight.dims, layer.kind]
        described += map(layer.settings.get, settings)
        described += map(self._quantization, (layer.inputs["input1_id"], weight, layer.result))
        if _only_scales_pixels(layer):
            described.append("scales")
        if _key_leaves_out_bias(layer, weight):
            described.append(self.name(layer.inputs["bias_id"]))
        return _name_for(described)

    def _quantization(self, tensor: XnnTensor) -> object:
        parameters = dict(tensor.quantization.get("quant_params", {}))
        if index := parameters.pop("scale_buffer_idx", 0):
            parameters["scale"] = self._delegate.constants[index]["named_key"]
        return tensor.dtype, sorted(parameters.items())

    def _another_file_may_differ(self, name: str) -> bool:
        """Whether another file may hold the same bytes and pack them in another way.

        A trained float weight has the same shape wherever its bytes occur. A generated one, such as
        the ones of a sum, can have any shape. The cache then packs it twice under one name, and
        unloading either file frees the other's weights.
        """
        ((layer, *_),) = self.layers[name].values()
        weight = _weight_of(layer)
        assert weight
        if weight.quantization or _key_leaves_out_bias(layer, weight):
            return True
        if layer.kind in (_TRANSPOSED, _PRODUCT) or layer.settings["flags"]:
            return True
        sample = memoryview(self.data(name))[:_SAMPLE_BYTES]
        return len(set(sample.cast("I" if weight.dtype == "fp32" else "H"))) <= _FEW_VALUES

    def _set_apart(self, layer: Operator, name: str) -> None:
        weight = _weight_of(layer)
        assert weight
        bias, dtype = layer.inputs.get("bias_id"), _type_of_keyed_bias(layer, weight)
        if dtype is None or (bias and not bias.is_constant):
            field = "input2_id" if layer.kind == _PRODUCT else "filter_id"
            layer.inputs[field] = self._copy(weight, self.data(self.name(weight)), name)
        elif bias:
            layer.inputs["bias_id"] = self._copy(bias, self.data(self.name(bias)), name)
        else:
            channels = layer.result.dims[-1]
            del layer.settings["bias_id"]
            model = _bias_like(weight, dtype, channels)
            layer.inputs["bias_id"] = self._copy(model, bytes(4 * channels), name)

    def _copy(self, model: XnnTensor, data: bytes, packed_name: str) -> XnnTensor:
        """A constant that goes into the same file as `model`, at an address of its own."""
        name = _name_for([packed_name, self.name(model)])
        # ExecuTorch stores equal bytes once. Appending the name, which nothing reads, stops that.
        index = self._delegate.add(name, self.name(model), data, name.encode())
        fields = {**model.fields, "id_out": None, "constant_buffer_idx": index}
        return XnnTensor(fields, model.quantization)


def _bias_like(weight: XnnTensor, dtype: str, channels: int) -> XnnTensor:
    """The description of a bias, for `_copy` to give data. XNNPACK ignores a bias's scales."""
    fields = {"datatype": f"xnn_datatype_{dtype}", "num_dims": 1, "dims": [channels]}
    inline_scales = {"scale": [1.0] * channels, "scale_buffer_idx": 0, "num_scales": channels}
    kind, parameters = {
        "qint32": ("PerTensorQuant", {"scale": 1.0, "zero_point": 0}),
        "qcint32": ("PerChannelQuant", {"channel_dim": 0, **inline_scales}),
    }.get(dtype, ("", {}))
    quantization = {"quant_params_type": kind, "quant_params": parameters} if kind else {}
    return XnnTensor(weight.fields | fields, quantization)
