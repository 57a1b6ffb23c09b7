"""A model that was exported without `eval()` is refused, unless that is meant."""

import pytest
import torch
import torch.nn.functional as F
from executorch.export import export as export_with
from harness import calls, checked, export, pure
from parameterized import parameterized
from torch import nn
from torch.export.experimental import _export_forward_backward

from unclone.backends import Runner, UncloneError, export_recipe, lower
from unclone.fx_passes import prepare
from unclone.fx_passes.conditions.training_mode import refuse_training_mode

pytestmark = pytest.mark.version_independent

CALLS = calls((2, 4, 4))


class Wrapped(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def attending():
    attention = nn.MultiheadAttention(4, 2, 0.5)
    return Wrapped(attention, lambda layer, x: layer(x, x, x, need_weights=False)[0])


MODAL = {
    "dropout": nn.Dropout,
    "dropout_in_place": lambda: nn.Sequential(nn.ReLU(), nn.Dropout(inplace=True)),
    "dropout_of_channels": nn.Dropout1d,
    "alpha_dropout": nn.AlphaDropout,
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "instance_norm": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "rrelu": nn.RReLU,
    "attention": attending,
    "lstm": lambda: Wrapped(nn.LSTM(4, 4, 2, dropout=0.5), lambda layer, x: layer(x)[0]),
    "without_gradients": lambda: Wrapped(nn.Dropout(), torch.no_grad()(lambda f, x: f(x))),
}


@parameterized.expand(MODAL)
def test_a_layer_is_refused_until_eval(name):
    model = MODAL[name]()
    with pytest.raises(UncloneError, match="training mode.*eval.*allow_training=True"):
        lower(export(model, CALLS[0]))
    refuse_training_mode(export(model.eval(), CALLS[0]))


@parameterized.expand(["dropout", "batch_norm"])
def test_it_shows_after_decomposition_too(name):
    with pytest.raises(UncloneError, match="training mode"):
        prepare(export(MODAL[name](), CALLS[0]).run_decompositions())
    refuse_training_mode(export(MODAL[name]().eval(), CALLS[0]).run_decompositions())


def test_layers_that_are_the_same_in_training_pass():
    norms = nn.BatchNorm1d(4, track_running_stats=False), nn.InstanceNorm1d(4)
    checked(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), *norms), CALLS, backend="portable")
    refuse_training_mode(export(pure(lambda x: torch.bernoulli(x, 0.5).norm(p=3)), CALLS[0]))


def test_dropout_that_is_meant_has_a_way_in():
    model, ones = pure(lambda x: F.dropout(x, 0.5, training=True)), (torch.ones(1000),)
    with pytest.raises(UncloneError, match="training mode"):
        export_with(model, [ones], export_recipe(backend="portable"))
    recipe = export_recipe(backend="portable", allow_training=True)
    lowered = lower(export(model, ones), backend="portable", allow_training=True)
    for file in (lowered.buffer, export_with(model, [ones], recipe).get_pte_buffer()):
        dropped = Runner(file)(*ones)
        assert 400 < dropped.count_nonzero() < 600 and dropped.unique().tolist() == [0, 2]


def test_a_program_with_gradients_passes():
    model = Wrapped(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), lambda f, x: f(x).sum())
    refuse_training_mode(_export_forward_backward(export(model, CALLS[0])))
