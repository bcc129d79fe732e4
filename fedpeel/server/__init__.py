"""The server's half of a run: rounds, sampling, metrics and commits."""
