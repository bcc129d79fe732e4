"""Python runs this at the start of each process that a test starts."""

import gc

gc.set_threshold(200_000, 50, 100)  # collecting while torch is imported adds a quarter to that
