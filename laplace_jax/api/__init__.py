"""`Model`, `fit`, `Fit` and `compare`."""
