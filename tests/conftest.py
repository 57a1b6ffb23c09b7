import gc
import os
import zlib
from collections import Counter

import executorch.runtime  # noqa: F401  (must load before any kernel library)
import pytest
from fast_tracing import speed_up_tracing

# Every pass, in every test, is followed by the verifier of origins.
os.environ["UNCLONE_VERIFY_ORIGINS"] = "1"

speed_up_tracing()

_QUICK_SAMPLE = 6
_ABOUT_VERSIONS = """test_aliasing_cases test_cpp_callers test_donation test_faults test_runner
    test_upstream_faults""".split()


@pytest.fixture(autouse=True)
def _own_cache_folder(request, tmp_path_factory, monkeypatch):
    """Results are kept as they are for users, but no test finds another's."""
    folder = tmp_path_factory.getbasetemp() / f"kept-{zlib.crc32(request.node.nodeid.encode())}"
    monkeypatch.setenv("UNCLONE_CACHE_DIR", str(folder))
    monkeypatch.delenv("UNCLONE_CACHE_GB", raising=False)


def pytest_collection_finish():
    # Otherwise each collection walks all that the tests have imported.
    gc.freeze()


def pytest_addoption(parser):
    help_ = "run every test of what differs by version, and every Nth of the others"
    parser.addoption("--sample", type=int, metavar="N", help=help_)
    help_ = "run the tests marked `quick`, and a sample of each file's that are not marked `slow`"
    parser.addoption("--quick", action="store_true", help=help_)


def _quick(items):
    seen = Counter()
    for item in items:
        if item.get_closest_marker("quick"):
            yield item
        elif not item.get_closest_marker("slow"):
            if seen[item.path] % _QUICK_SAMPLE == 0:
                yield item
            seen[item.path] += 1


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = list(_quick(items))
    if every := config.getoption("sample"):
        items[:] = [
            item
            for item in items
            if item.path.stem in _ABOUT_VERSIONS or zlib.crc32(item.nodeid.encode()) % every == 0
        ]
