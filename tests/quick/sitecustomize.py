"""Python runs this at the start of each process that a test starts."""

import atexit
import gc
import os

gc.set_threshold(200_000, 50, 100)  # collecting while torch is imported adds a quarter to that
atexit.register(gc.freeze)  # and the last collections take a second
# Only a power cut could tell, and test_commits.py checks that the calls are made, and in order.
os.fsync = lambda file: None
