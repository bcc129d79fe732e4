"""Deployment on real sites: the program that a site runs, and the operator's tools."""
