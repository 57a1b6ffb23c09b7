import gc
import os
import zlib

import executorch.runtime  # noqa: F401  (must load before any kernel library)
from fast_tracing import speed_up_tracing

# Every pass, in every test, is followed by the verifier of origins.
os.environ["UNCLONE_VERIFY_ORIGINS"] = "1"

speed_up_tracing()

_ABOUT_VERSIONS = """test_aliasing_cases test_cpp_callers test_donation test_faults test_runner
    test_upstream_faults""".split()


def pytest_collection_finish():
    # Otherwise each collection walks all that the tests have imported.
    gc.freeze()


def pytest_addoption(parser):
    help_ = "run every test of what differs by version, and every Nth of the others"
    parser.addoption("--sample", type=int, metavar="N", help=help_)


def pytest_collection_modifyitems(config, items):
    if every := config.getoption("sample"):
        items[:] = [
            item
            for item in items
            if item.path.stem in _ABOUT_VERSIONS or zlib.crc32(item.nodeid.encode()) % every == 0
        ]
