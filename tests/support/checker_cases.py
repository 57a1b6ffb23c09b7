"""Small models for the checker's tests. Each is lowered at most once in a test run."""

import torch
from editable_plans import Case, case, floats, ramp
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop

ROWS = ({0: torch.export.Dim("rows", min=3, max=8)},)


def varying_rows(step):
    return floats(((5, 3, 8)[step % 3], 4))(step)


def row_and_position(step):
    return *floats((1, 4))(step), torch.tensor([(1, 3, 0)[step % 3]])


@case(floats((4, 4), (4,)), buffers={"weight": ramp(4, 4)})
def chain(self, x, row):
    a = x.sin()
    b = (a * a).exp()
    c = row.cos() + b
    return (c @ self.weight).flip(0) - a


@case(floats((4, 4)), buffers={"table": ramp(4, 4)})
def pieces(self, x):
    h = x.sin()
    top, bottom = h.split(2)
    joined = torch.cat([top.exp(), bottom.cos()]).tanh()
    turned = h[3].unsqueeze(0).permute(1, 0).neg()
    return joined, turned, h[:, 1:3].abs(), h.permute(1, 0).sigmoid(), self.table[2:].clone() * top


@case(floats((2, 3, 2, 2)))
def layouts(self, x):
    return x.sin().clone(memory_format=torch.channels_last).cos()


@case(floats((3, 4)))
def log_probabilities(self, x):
    return x.log_softmax(1)


@case(varying_rows, dynamic=ROWS)
def dynamic(self, x):
    h = x.sin().unsqueeze(0).cos()
    return h.view(-1).exp(), x[: x.shape[0] - 1].neg()


@case(row_and_position, buffers={"cache": ramp(4, 4), "total": ramp(1, 4)})
def stateful(self, row, position):
    before = self.cache.sum(0)
    self.cache.index_put_((position,), row)
    scaled = self.total.sin()
    self.total.add_(row)
    return before, self.cache.cos(), scaled


@case(floats((4,), (4,), (4,)), alloc_graph_input=False, donated=("args_0",))
def caller_owned(self, donated, mutated, kept):
    mutated.add_(kept)
    return donated.sin().cos() * kept.exp().neg()


@case(floats((3, 4)))
def branching(self, x):
    h = x.exp()

    def inner(t):
        return torch.cond(t.mean() > 1.9, lambda u: u.tanh(), lambda u: u.neg(), (t,))

    return torch.cond(x.sum() > 0, lambda t: inner(t).sin(), lambda t: t.cos(), (h,)) - h


@case(floats((3, 4)))
def two_conds(self, x):
    first = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))
    second = torch.cond(x.sum() > 0, lambda t: t.exp(), lambda t: t.neg(), (x,))
    return first - second


@case(floats((3, 4), (4,)))
def mapping(self, xs, y):
    return map_rows(lambda x, h: (x + h).sin().neg(), xs, y.exp()).cos()


@case(floats((3, 4), (4,)))
def scanning(self, xs, y):
    def step(carry, x):
        return (carry * x).sin(), carry.cos().neg()

    return scan(step, y.exp(), xs)


@case(floats((4,), (4,)), has_open_loops=True)
def converging(self, x, y):
    factor = y.sigmoid()
    return while_loop(lambda h: h.abs().sum() > 0.1, lambda h: ((h * factor).sin(),), (x.exp(),))


@case(floats(*[(64, 64)] * 4), buffers={"weight": ramp(64, 64).sin() / 8}, xnnpack=True)
def delegated(self, a, b, c, d):
    product = torch.nn.functional.linear(a * b, self.weight)
    clamped = torch.nn.functional.linear(c, self.weight).relu().clamp(max=0.5)
    return product, clamped, (product + d) * a


@case(floats((4,)), buffers={"front": ramp(4), "back": -ramp(4)})
def swapping(self, x):
    front, back = self.front.clone(), self.back.clone()
    self.front.copy_(back)
    self.back.copy_(front)
    return x + front


_library = torch.library.Library("checker_tests", "DEF")
_library.define("remember(Tensor value, Tensor(a!) cache) -> Tensor")
_library.impl("remember", lambda value, cache: value.new_empty(()), "Meta")
_library.define("remember.out(Tensor value, Tensor(a!) cache, *, Tensor(b!) out) -> Tensor(b!)")


@case(floats((4,)), buffers={"cache": ramp(4)})
def custom_mutation(self, x):
    before = self.cache.sin()
    total = torch.ops.checker_tests.remember(x, self.cache)
    return before, self.cache.cos(), total


@case(floats((4,)))
def two_draws(self, x):
    return torch.rand(4) - torch.rand(4) * x


def _accumulate(self, x):
    self.total.add_(x)
    return self.total.sin()


def _peek(self, x):
    return (self.total * x).cos().exp()


def _unrelated(self, x):
    return x.sin().cos() * x.exp()


shared_state = Case(
    _accumulate,
    floats((4,)),
    {"total": ramp(4)},
    others={"peek": _peek},
    share_mutable_buffers=True,
)
unshared_state = Case(_accumulate, floats((4,)), {"total": ramp(4)}, others={"other": _unrelated})
