"""Hessian formats and their factorisations, batched over independent blocks."""
