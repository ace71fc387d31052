"""Runs first in each process that a test starts. Collecting less often saves it a sixth."""

import gc

gc.set_threshold(100_000, 50)
