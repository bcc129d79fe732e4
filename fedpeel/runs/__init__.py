"""The run folder: plain files, complete and consistent after every round."""

FORMAT = 2
AT_SITES = "sites://own"
"""The `data` of a deployed run."""
