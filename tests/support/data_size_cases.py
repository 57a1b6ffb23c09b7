"""Small programs from detectors, speech models and mixtures of experts, by their kind."""

import math

import torch
import torch.nn.functional as F
from harness import module
from torch import nn
from torch.export import Dim
from torchvision import ops

CASES = {}


def _drawn(call, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(call))


def some_none_all(*shape):
    """Of which some values are positive, then none, all, few, and just the first."""
    shifted = [_drawn(call, *shape) + shift for call, shift in enumerate((0, -9, 9, -0.5, -9))]
    shifted[-1].view(-1)[0] = 1
    return [(x,) for x in shifted]


def boxes(count):
    """With scores of which some, none, all, few and one are positive."""
    all_calls = []
    for call, (scores,) in enumerate(some_none_all(count)):
        corners = _drawn(call + 9, count, 2).abs() * count**0.5
        all_calls.append(
            (torch.cat([corners, corners + 3 + _drawn(call, count, 2).abs()], 1), scores)
        )
    return all_calls


def case(all_calls, dynamic=None, **members):
    def add(forward):
        CASES[forward.__name__] = module(forward, **members), all_calls, dynamic
        return forward

    return add


def _count(x):
    return (x[:, 0] > 0).sum().item()


ROWS = some_none_all(12, 4)
LENGTHS = [(_drawn(n, 2, n),) for n in (5, 2, 128, 9)], [{1: Dim("length", max=128)}]
CHOICES = [((x.abs() * 2).long().clamp(max=3),) for (x,) in some_none_all(8)] + [
    (torch.zeros(8).long(),)
]


@case(boxes(24))
def first_few_detections(self, corners, scores):
    return corners[ops.nms(corners, scores, 0.4)[:5]]


@case(ROWS)
def slices_of_a_selection(self, x):
    kept = x[x[:, 0] > 0]
    return kept[:5] * 2, kept[2:], kept[-3:], kept[1:-1], kept[::2], kept[:1], kept[1:4, 1:3]


@case(ROWS)
def selected_size_not_first(self, x):
    rows = x[x[:, 0] > 0]
    both = rows[:, x[0] > 0]
    return (
        x[:, x[0] > 0] * 2,
        rows.T.sin(),
        both + 1,
        (x > 0).nonzero() + 1,
        rows[None, :, None] * 2,
    )


@case(some_none_all(40, 3, 12))
def long_masks(self, x):
    rows, cells = x[:, 0, 0] > 0, x[0] > 0
    kept = x[rows]
    return kept + x.sin()[rows], x[:, cells], x[x > 0], x.mT[rows, 1:, 2], kept[kept[:, 1, 1] > 0]


@case(some_none_all(40))
def long_masks_in_updates_and_branches(self, x):
    updated = x.clone()
    updated[x > 0] += 1
    return updated, torch.cond(x[0] > 0, lambda x: x[x > 1].sum(), lambda x: x[x > 0].sum(), (x,))


@case(ROWS)
def split_by_counts(self, x):
    count = _count(x)
    torch._check(count >= 0), torch._check(count <= 12)
    first, rest = x.split([count, 12 - count])
    return first * 2, rest + 1


@case(ROWS)
def split_by_a_list_of_counts(self, x):
    counts = torch.stack([(x[:, 0] > 1).sum(), (x[:, 0].abs() <= 1).sum(), (x[:, 0] < -1).sum()])
    return [part.cos() for part in x.T.split(counts.tolist(), 1)]


@case(ROWS)
def cut_at_a_count(self, x):
    count = _count(x)
    return x[:count] * 2, x[count:] + 1, x.narrow(0, 0, count).sum(0), torch.arange(count)


@case(ROWS)
def implied_bounds(self, x):
    durations = (x[:, 0].sigmoid() * 2.5).round().long()
    return (
        torch.zeros(x[:, 0].argmax().item(), 2),
        torch.arange(durations.sum().item()),
        x.repeat_interleave(durations, 0),
        torch.ones((x[0, 0] * 3).long().clamp(0, 7).item()),
    )


@case(ROWS)
def reductions_of_a_selection(self, x):
    kept = x[x[:, 0] > 0]
    best = kept[:, 1].topk(torch.sym_min(3, kept.shape[0]))
    return kept.sum(0), kept.mean(0), kept.T @ kept, kept.softmax(0), kept.cumsum(0), *best


@case(ROWS)
def kernels_that_fail_on_nothing(self, x):
    kept = x[x[:, 0] > 0]
    firsts = kept.index_select(0, kept.argmax(1) * 0)
    return kept.amax(1), kept.T.amin(0, True), kept.log_softmax(1), kept.log_softmax(0), firsts


@case(ROWS)
def arithmetic_on_a_count(self, x):
    count = x[x[:, 0] > 0].shape[0]
    return x * (count + 1) ** 0.5, x + count**2, x * math.floor(count / 5), x + abs(count - 4) % 3


@case(*LENGTHS)
def power_of_a_size(self, x):
    n = x.shape[1]
    return x / n**0.5, x * n**-0.5, x + n**2, x * 1.01**n, x * torch.sym_sqrt(n)


@case(*LENGTHS)
def floor_of_a_size(self, x):
    n = x.shape[1]
    return x * math.floor(n / 2), x.new_ones(math.floor(n * 0.7) + 2), x + math.floor(-n / 3)


@case(CHOICES)
def shift_operators(self, x):
    return x >> 1, x << 2, (x - 9) >> x, 1 << x, x.int().clone().__irshift__(1)


@case(ROWS, strength=torch.zeros(1))
def drawn_noise(self, x):
    drawn = x.new_empty(4).normal_(), torch.normal(x, 2.0), x.new_empty(4).uniform_(2, 3)
    return x + self.strength * sum(drawn) + self.strength * torch.normal(x, x.abs())


@case(some_none_all(64))
def windows_made_in_forward(self, x):
    windows = (
        torch.hamming_window,
        torch.blackman_window,
        torch.bartlett_window,
        torch.kaiser_window,
    )
    return [x * window(64, periodic) for window in windows for periodic in (True, False)]


@case(CHOICES)
def tokens_of_each_expert(self, chosen):
    weighted = torch.bincount(chosen % 3, chosen * 0.5)
    return torch.bincount(chosen, minlength=4), weighted


@case(
    [(_drawn(n, 6, 16).bfloat16(), torch.tensor([n, 3, 6]).int()) for n in (2, 0, 3)],
    w=_drawn(0, 3, 16, 16).bfloat16(),
)
def grouped_experts(self, x, ends):
    return torch._grouped_mm(x, self.w, ends)


@case(
    [
        (_drawn(n, 2, 4, 5, 6), _drawn(n, 2, 24, 3, 6) * 2, _drawn(n + 3, 2, 12, 3, 6))
        for n in range(3)
    ],
    w=_drawn(0, 6, 2, 3, 2),
    b=_drawn(1, 6),
)
def deformable_convolution(self, x, offsets, mask):
    settings = {"stride": (2, 1), "padding": 1, "dilation": (1, 2)}
    plain = ops.deform_conv2d(x, offsets[:, :12], self.w, **settings)
    return plain, ops.deform_conv2d(x, offsets, self.w, self.b, mask=mask, **settings)


@case(
    some_none_all(6, 4, 6, 6),
    layers=nn.Sequential(
        *(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(), nn.Linear(144, 3)),
    ),
)
def layers_on_selected_images(self, x):
    return self.layers(x[x[:, 0, 0, 0] > 0])


@case(some_none_all(3, 1, 4, 6))
def pool_of_at_most_one_image(self, x):
    return F.avg_pool2d(x[x[:, 0, 0, 0] > 0][:1], 2).relu()


@case(
    ROWS,
    layers=nn.Sequential(
        nn.Conv1d(4, 8, 3, padding=1), nn.LeakyReLU(), nn.ConvTranspose1d(8, 2, 4, 2, 1)
    ),
)
def layers_on_a_length_from_data(self, x):
    frames = torch.arange((x[:, 0] > 0).sum().clamp(min=1).item())
    torch._check(frames.shape[0] >= 1)
    return self.layers(x[frames].T[None])


@case(some_none_all(6000, 8), groups=nn.GroupNorm(2, 8), channels=nn.InstanceNorm1d(8))
def norms_along_a_length_from_data(self, x):
    frames = F.pad(x[x[:, 0] > 0].T, (0, 2), value=0.5)[None]
    return self.groups(frames), self.channels(frames)


@case(some_none_all(200, 8), norm=nn.LayerNorm(8), project=nn.Linear(8, 24))
def attention_over_selected_tokens(self, x):
    tokens = self.project(self.norm(x[x[:, 0] > 0]))
    heads = (part.unflatten(1, (2, 4)).transpose(0, 1)[None] for part in tokens.chunk(3, 1))
    return F.scaled_dot_product_attention(*heads)


@case(ROWS, total=torch.zeros(4))
def state_from_a_selection(self, x):
    kept = x[x[:, 0] > 0][:7]
    self.total.add_(kept.sum(0))
    return kept * self.total


@case(ROWS)
def selection_in_a_branch_and_a_loop(self, x):
    kept = x[x[:, 0] > 0]
    chosen = torch.cond(
        x.sum() > 0, lambda rows: rows.sum(0), lambda rows: rows.cos().sum(0), (kept,)
    )

    def step(turn, total):
        return turn + 1, (kept * total).sum(0).tanh()

    return torch.while_loop(lambda turn, _: turn < 3, step, (torch.tensor(0), chosen))[1]
