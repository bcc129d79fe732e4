"""Reads tables of text, numbers, categories or images, in any of the usual file formats."""
