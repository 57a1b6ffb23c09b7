"""Every ordered pair of the operators that ExecuTorch's backend or XNNPACK itself may fuse.

A step takes a tensor and `w`, which makes a weight of the given shape.
"""

import itertools

import torch
import torch.nn.functional as F

from sweeper.cases import Case


def _norm(x, w):
    channels = x.shape[1]
    return F.batch_norm(x, w(channels), w(channels, low=0.5), w(channels), w(channels))


def _matrix(x):
    return x.reshape(-1, x.shape[-1])


STEPS = {
    "conv": lambda x, w: F.conv2d(x, w(4, x.shape[1], 3, 3), w(4), padding=1),
    "depthwise": lambda x, w: F.conv2d(x, w(x.shape[1], 1, 2, 2), groups=x.shape[1]),
    "deconv": lambda x, w: F.conv_transpose2d(x, w(x.shape[1], 2, 2, 2), w(2), stride=2),
    "grouped_deconv": lambda x, w: F.conv_transpose2d(x, w(x.shape[1], 1, 2, 2), groups=2),
    "conv1d": lambda x, w: F.conv1d(x, w(4, x.shape[1], 2), w(4)),
    "linear": lambda x, w: F.linear(x, w(4, x.shape[-1]), w(4)),
    "addmm": lambda x, w: torch.addmm(w(4), x, w(x.shape[-1], 4)),
    "mm": lambda x, w: x @ w(x.shape[-1], 4),
    "bmm_right": lambda x, w: w(x.shape[0], 2, x.shape[1]).bmm(x),
    "add": lambda x, w: x + w(x.shape[-1]),
    "sub": lambda x, w: w(*x.shape) - x,
    "mul": lambda x, w: x * w(1),
    "div": lambda x, w: x / w(*x.shape[1:], low=0.5),
    "square": lambda x, w: x * x,
    "neg": lambda x, w: -x,
    "norm": _norm,
    "relu": lambda x, w: x.relu(),
    "hardtanh": lambda x, w: F.hardtanh(x, -0.5, 0.75),
    "add_relu6": lambda x, w: F.relu6(x + x),
    "clamp": lambda x, w: x.clamp(max=-0.25),
    "minimum": lambda x, w: torch.minimum(x, w(1)),
    "maximum": lambda x, w: torch.maximum(w(1), x),
    "prelu": lambda x, w: F.prelu(x, w(x.shape[1])),
    "pad": lambda x, w: F.pad(x, (1, 0, 0, 2)),
    "pad_with_ones": lambda x, w: F.pad(x, (1, 1), value=1.0),
    "avg_pool": lambda x, w: F.avg_pool2d(x, 2),
    "max_pool": lambda x, w: F.max_pool2d(x, 2, padding=1),
    "resize": lambda x, w: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "mean": lambda x, w: x.mean([-2, -1], keepdim=True),
    "max": lambda x, w: x.max(x.dim() - 1, keepdim=True)[0],
    "softmax": lambda x, w: x.softmax(-1),
    "transpose": lambda x, w: x.mT,
    "permute": lambda x, w: x.movedim(1, -1),
    "reshape": lambda x, w: x.reshape(x.shape[::-1]),
    "slice": lambda x, w: x[:, 1:],
    "cat": lambda x, w: torch.cat([x, w(*x.shape), x], 1),
    "clone": lambda x, w: x.clone(),
}
# Those that XNNPACKQuantizer annotates or lets its scales pass through, and one that it does not.
QUANTIZABLE = """
    conv depthwise deconv conv1d linear add mul norm relu hardtanh pad max_pool mean permute reshape
    slice cat softmax
""".split()
# With equal sizes, a confusion of dimensions gives wrong values instead of an error.
_SHAPES = [(2, 4, 4, 4), (2, 4, 4), (4, 4)]


def chain(steps, x, returns_both=False):
    """The steps in a row, with the weights that they ask for. None if they do not suit `x`."""
    tensors, generator = [x], torch.Generator().manual_seed(0)

    def make(*shape, low=-1.0):
        tensors.append((torch.rand(shape, generator=generator) * 2 + low).to(x.dtype))
        return tensors[-1]

    def run(x, w):
        return list(itertools.accumulate(steps, lambda x, step: step(x, w), initial=x))

    def function(x, *weights):
        stored = iter(weights)
        *_, middle, result = run(x, lambda *_, **__: next(stored))
        return (middle, result) if returns_both else result

    try:
        if not run(x, make)[-1].numel():
            return None
    except (RuntimeError, ValueError, IndexError, NotImplementedError):
        return None
    return function, tensors, frozenset(range(1, len(tensors)))


def _case(names, x, returns_both):
    layout = "" if x.is_contiguous() else ", channels-last"
    name = f"then {names[1]} on {list(x.shape)}{layout}{', both returned' * returns_both}"
    made = chain([STEPS[name] for name in names], x, returns_both)
    return made and Case(names[0], name, *made)


def cases(dtype, *, channels_last=False, returns_both=False, quantized=False):
    """Each pair at the highest rank that suits it."""
    generator = torch.Generator().manual_seed(1)
    inputs = [(torch.randn(shape, generator=generator) * 2).to(dtype) for shape in _SHAPES]
    if channels_last:
        inputs = [inputs[0].contiguous(memory_format=torch.channels_last)]
    for names in itertools.product(QUANTIZABLE if quantized else STEPS, repeat=2):
        yield from itertools.islice(
            filter(None, (_case(names, x, returns_both) for x in inputs)), 1
        )
