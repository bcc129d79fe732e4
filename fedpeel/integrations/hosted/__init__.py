"""Runs Flower's own strategies, unchanged, inside a fedpeel round."""
