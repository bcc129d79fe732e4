"""The run folder: plain files, complete and consistent after every round."""

FORMAT = 1
AT_SITES = "sites://own"
"""The `data` of a deployed run."""
