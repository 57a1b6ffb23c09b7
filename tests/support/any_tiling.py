"""`fit` would tile no small program, and few stretches of a large one. This tiles at random."""

import itertools
import random
from unittest import mock

from unclone.backends.memory.tiling import bands, estimates, fitting, search

_ATTEMPTS = 30


def allowed_paces(stretch):
    paces = bands.paces(stretch)
    return paces and list(itertools.compress(paces, bands.Bands(stretch, paces).are_allowed()))


def any_tiling(seed, finest=0.2, axes=(0, 1, 1, 2, 2, 2, 3)):
    """`finest` is the share of stretches that get the thinnest bands allowed."""
    rng = random.Random(seed)

    def random_option(stretches, first):
        count = len(stretches.order)
        for _ in range(_ATTEMPTS):
            last = min(first + rng.randrange(rng.choice((4, 12, 40))), count - 1)
            if stretches.order[last].results:
                stretch = stretches.between(first, last, rng.choice(axes))
                if stretch and (paces := allowed_paces(stretch)):
                    few = [pace for pace in paces if len(pace) <= 12] or paces[:1]
                    # Kernels change their code at bands of one row, which the last pace has.
                    pace = paces[-1] if rng.random() < finest else rng.choice(few)
                    return estimates.Option(stretch, pace, 0, 0)
        return None

    def choose(fitter, plain):
        stretches, options, first = fitter._search.stretches, [], 0
        while first < len(stretches.order):
            option = random_option(stretches, first)
            options += [option] if option else []
            first = (option.stretch.last if option else first) + 1
        return fitter._tried(search.Tiling(tuple(options), 0, 0))

    return mock.patch.object(fitting.Fitter, "_choose", choose)
