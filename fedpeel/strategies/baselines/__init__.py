"""Baselines: FedAvg, training alone, and training on pooled data."""
