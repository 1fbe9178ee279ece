import os
import random

# One thread a process, set before torch loads: the tests run in parallel, and subprocesses inherit it.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import settings

import recall_rl  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def same_draws():
    """So that a test does not depend on those that its process ran before it."""
    random.seed(0)
    np.random.seed(0)
