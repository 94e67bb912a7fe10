"""Checks on how a traced model uses category codes and indices."""
