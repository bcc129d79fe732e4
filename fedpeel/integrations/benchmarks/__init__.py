"""Benchmark data sets, in the files and folders in which other projects publish them."""
