"""Settings for a process that lowers many small programs. They change no result."""

import functools
import gc

from torch._export import utils


def speed_up_tracing():
    # Tracing makes many small objects; collecting them less often saves a third of each lowering.
    gc.set_threshold(100_000)
    # This only fills in torch.ops, yet each decomposition repeats it: a quarter of what is left.
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
