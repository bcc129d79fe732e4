"""Methods that keep or adapt a part of the model for each client."""
