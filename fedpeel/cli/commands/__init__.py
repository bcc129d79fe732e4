"""A module for each subcommand that is more than one call."""
