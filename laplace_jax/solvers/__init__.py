"""Newton's method, the multistart, and the implicit derivatives of a mode."""
