"""How far a right result may be from eager's.

Half precision and quantization round so coarsely that no one figure suits all programs. So eager
runs again with noise wherever a backend may round otherwise, and the results show how far it gets.
"""

import copy
from collections import defaultdict
from contextlib import nullcontext

from fuzzer.reference import run_eager

# isort: split
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Inputs are of order 1, so a misplaced value is far outside the tolerance, and rounding far inside.
TOLERANCE = 2e-3
LARGEST = 500
_NOISY_RUNS = 3
# Beyond this part of a result's magnitude, a tolerance could hide a wrong result.
_WIDEST = 0.15


def difference(actual, expected, tolerance):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"is {actual.dtype}{[*actual.shape]}, expected {expected.dtype}{[*expected.shape]}"
    tolerance = tolerance if expected.is_floating_point() else 0
    relative = min(tolerance, TOLERANCE) / 10
    wrong = ~torch.isclose(actual.double(), expected.double(), rtol=relative, atol=tolerance)
    if not wrong.any():
        return None
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} values: "
        f"{actual[wrong][0].item():.6g}, expected {expected[wrong][0].item():.6g} ± {tolerance:.2g}"
    )


def _magnitude(tensor):
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item()


def _halves(tree):
    tensors = filter(torch.is_tensor, tree_leaves(tree))
    return [tensor for tensor in tensors if tensor.dtype == torch.float16 and tensor.numel()]


class _Noise(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def signs(self, tensor):
        return torch.randint(2, tensor.shape, generator=self._generator) * 2 - 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.disturb(operator, args, result)
        return result


class HalfNoise(_Noise):
    """Moves each result by about one unit in the last place of its largest value."""

    least, margin = 1e-2, 4
    # Eager adds these up in single precision. A backend need not, and partial sums can be large.
    _SUMS = frozenset("addmm mm bmm mv convolution sum mean cumsum avg_pool2d".split())

    def disturb(self, operator, args, result):
        if operator.is_view:
            return
        operands = _halves(args) if operator.overloadpacket.__name__ in self._SUMS else []
        for tensor in _halves(result):
            largest = max(map(_magnitude, [tensor, *operands]))
            tensor.add_(self.signs(tensor) * (largest * torch.finfo(torch.float16).eps))


class RoundingNoise(HalfNoise):
    """Also moves each product by what rounding both of its factors to 8 bits may do."""

    margin = 2

    def disturb(self, operator, args, result):
        if operator.overloadpacket.__name__ in ("addmm", "mm", "bmm", "mv") and result.numel():
            left, right = args[-2:]
            step = _magnitude(left) * _magnitude(right) * left.shape[-1] ** 0.5 / 200
            if result.is_floating_point():
                result.add_(self.signs(result) * step)
        if operator.overloadpacket.__name__ == "mkldnn_rnn_layer":
            result[0].add_(self.signs(result[0]) * max(_magnitude(args[0]), 1) / 200)
        super().disturb(operator, args, result)


class StaticNoise(RoundingNoise):
    """Also moves the results of layers, and of what joins them, by half a step of their range."""

    def disturb(self, operator, args, result):
        kind = operator.overloadpacket.__name__.rstrip("_")
        if kind in ("convolution", "addmm", "mm", "add", "mul", "cat") and result.numel():
            step = _magnitude(result) / 255
            if kind == "convolution":
                step += _magnitude(args[0]) * _magnitude(args[1]) * args[1][0].numel() ** 0.5 / 400
            if result.is_floating_point():
                result.add_(self.signs(result) * step)
        super().disturb(operator, args, result)


class QuantizationNoise(_Noise):
    """Moves each activation by one step as it is quantized."""

    least, margin = TOLERANCE, 2

    def disturb(self, operator, args, result):
        if operator.overloadpacket.__name__.startswith("quantize_"):
            limits = torch.iinfo(result.dtype)
            result.copy_((result + self.signs(result)).clamp(limits.min, limits.max))


class CacheNoise(TorchFunctionMode):
    """Moves a long cache's keys and values by half a step as they are read, on top of `other`."""

    def __init__(self, dtype, other):
        super().__init__()
        self._step = 1 / 254 if dtype == "int8" else 2**-11
        self._other, self._signs = other or nullcontext(), _Noise().signs
        self.least, self.margin = getattr(other, "least", TOLERANCE), 4

    def __enter__(self):
        self._other.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._other.__exit__(*error)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (
            function is torch.nn.functional.scaled_dot_product_attention
            and args[1].shape[-2] >= 128
        ):
            peaks = (x.abs().amax(-1, keepdim=True) for x in args[1:3])
            moved = (
                x + self._signs(x) * peak * self._step
                for x, peak in zip(args[1:3], peaks, strict=True)
            )
            args = (args[0], *moved, *args[3:])
        return function(*args, **kwargs or {})


def tolerances(model, make_calls, expected, noise=None):
    """By method and position in `Result.tensors`. Raises if rounding could decide a result."""
    if not all((t.double().abs() <= LARGEST).all() for result in expected for t in result.tensors):
        raise ValueError("its values are too large")
    if noise:
        return _measured(model, make_calls, expected, noise)
    # State can feed on itself, and so amplify rounding from call to call.
    nudged = [
        (method, [x * (1 + 1e-6) if x.is_floating_point() else x for x in inputs])
        for method, inputs in make_calls()
    ]
    model = copy.deepcopy(model)
    for state in filter(torch.is_floating_point, model.buffers()):
        state.mul_(1 + 1e-6)
    for _, near, exact in _pairs(run_eager(model, nudged), expected):
        if difference(near, exact, TOLERANCE / 10):
            raise ValueError("its values are too sensitive")
    return defaultdict(lambda: TOLERANCE)


def _measured(model, make_calls, expected, noise):
    allowed, magnitudes = defaultdict(float), defaultdict(lambda: 1.0)
    for _ in range(_NOISY_RUNS):
        for place, near, exact in _pairs(run_eager(model, make_calls(), noise), expected):
            if not exact.numel():
                continue
            moved = (near.double() - exact.double()).abs().nan_to_num(LARGEST).max().item()
            if moved and not exact.is_floating_point():
                raise ValueError("its values are too sensitive")
            allowed[place] = max(allowed[place], noise.least + noise.margin * moved)
            magnitudes[place] = max(magnitudes[place], _magnitude(exact))
    if any(allowed[place] > _WIDEST * magnitudes[place] for place in allowed):
        raise ValueError("its values are too sensitive")
    return allowed


def _pairs(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        for position, pair in enumerate(zip(ours.tensors, theirs.tensors, strict=True)):
            yield (ours.method, position), *pair
