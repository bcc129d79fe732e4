"""Methods for clients whose data are of different domains."""
