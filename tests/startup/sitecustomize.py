"""Runs first in each Python that a test starts. The collector is a third of importing torch and exiting."""

import atexit
import gc

gc.set_threshold(10_000)
atexit.register(gc.freeze)
