"""The operator's side of a deployment: its keys, its SuperLink, and what is submitted to it."""
