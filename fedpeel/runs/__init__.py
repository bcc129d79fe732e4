"""The run folder: plain files, complete and consistent after every round."""

FORMAT = 1
