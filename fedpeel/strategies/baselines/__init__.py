"""FedAvg, and training alone or on pooled data."""
