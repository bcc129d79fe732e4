"""The file formats of medical scans. They need the `medical` extra."""
