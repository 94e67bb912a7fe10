"""Estimates of the integration error, and reports on them."""
