"""Winograd's algorithm would pay on no small layer. These use it whatever it costs."""

import contextlib
import itertools
import random
from unittest import mock

from unclone.backends.xnnpack.winograd import choice, schemes
from unclone.backends.xnnpack.winograd.sketch import HEIGHT, WIDTH
from unclone.backends.xnnpack.winograd.tiles import Tile


@contextlib.contextmanager
def _taking_the_first_of(offered):
    offers_for = choice.offers_for

    def spend(groups, budget, starting):
        for group in groups:
            group.chosen = group.offers[-1] if budget else group.offers[0]
        return {None: 0}

    with mock.patch.multiple(
        choice,
        schemes_for=offered,
        offers_for=lambda layer: itertools.islice(offers_for(layer), 2),
        _spend=spend,
        _FEWEST_OPERATORS=0,
    ):
        yield


def any_scheme(seed):
    """Each layer gets one of its schemes, at random."""
    rng = random.Random(seed)

    def shuffled(layer):
        return sorted(schemes.schemes_for(layer), key=lambda _: rng.random())

    return _taking_the_first_of(shuffled)


def only_scheme(name):
    """Such as "h43b w23 computed": batched F(4, 3) along the height, then F(2, 3) along the width.

    A layer gets it only if it is among that layer's own.
    """
    words = name.split()
    dims = {"h": HEIGHT, "w": WIDTH}
    tiles = [Tile(dims[w[0]], int(w[1]), int(w[2]), w[3:] == "b") for w in words if w[0] in dims]
    wanted = schemes.Scheme(tuple(tiles), "unfolded" in words, "computed" in words)
    return _taking_the_first_of(lambda layer: {wanted}.intersection(schemes.schemes_for(layer)))
