"""Comparisons: many runs on the same partitions and seeds, with one report on all of them."""
