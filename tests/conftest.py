import gc
import os

import executorch.runtime  # noqa: F401  (must load before any kernel library)
from fast_tracing import speed_up_tracing

# Every pass, in every test, is followed by the verifier of origins.
os.environ["UNCLONE_VERIFY_ORIGINS"] = "1"

speed_up_tracing()


def pytest_collection_finish():
    # Otherwise each collection walks all that the tests have imported.
    gc.freeze()
