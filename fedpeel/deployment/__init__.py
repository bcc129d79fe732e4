"""Running on real sites: what a site runs, and what the operator of the federation runs."""
