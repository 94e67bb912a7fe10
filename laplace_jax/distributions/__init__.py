"""Response families, links and covariance matrices."""
