import os

# One thread a process, set before torch loads: the tests run in parallel, and subprocesses inherit it.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from hypothesis import settings

import recall_rl  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
