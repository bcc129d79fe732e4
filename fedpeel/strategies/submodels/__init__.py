"""Methods in which a client trains a pruned or low-rank model."""
