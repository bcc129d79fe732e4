"""Flower's own strategies, run unchanged inside a fedpeel round."""
