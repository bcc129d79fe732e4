"""Secure aggregation (Bonawitz et al., 2017), for a server that is honest but curious."""
