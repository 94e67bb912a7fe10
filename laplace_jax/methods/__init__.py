"""Integration methods, which turn a Gaussian approximation into a log integral."""
