"""Parameter transforms, the objective and the outer search."""
