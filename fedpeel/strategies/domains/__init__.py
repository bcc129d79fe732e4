"""Methods for clients whose data come from different domains."""
