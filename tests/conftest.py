import gc
import os

# Every pass, in every test, is followed by the verifier of origins.
os.environ["UNCLONE_VERIFY_ORIGINS"] = "1"

# Tracing makes many small objects; collecting them less often saves a third of each lowering.
gc.set_threshold(100_000)

import executorch.runtime  # noqa: E402, F401  (must load before any kernel library)


def pytest_collection_finish():
    # Otherwise each collection walks all that the tests have imported.
    gc.freeze()
