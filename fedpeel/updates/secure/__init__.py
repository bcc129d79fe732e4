"""Secure aggregation (Bonawitz et al., 2017). Deployed sites add signatures to its steps."""
