"""Local training on one client's data: the training loop, its settings and its fast paths."""
