"""Data sets and partitioners that come through flwr-datasets, the `hub` extra."""
