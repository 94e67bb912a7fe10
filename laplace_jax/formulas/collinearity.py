"""Least squares by Householder QR, dropping linearly dependent columns in order, as R does."""

import numpy as np
from scipy.linalg import qr, solve_triangular

# R's tolerance for the relative norm of a column's component orthogonal to earlier ones.
_TOLERANCE = 1e-7


def solve_least_squares(
    columns: list[np.ndarray], target: np.ndarray
) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The indices of the independent columns, their coefficients, and the residuals."""
    r = qr(np.array([*columns, target]).T, mode="raw", overwrite_a=True, check_finite=False)[1]
    # With entries of at most 1, no square overflows or underflows.
    scales = np.maximum(np.abs(r).max(axis=0), np.finfo(float).tiny)
    r = r / scales
    norms, kept = np.linalg.norm(r, axis=0), list[int]()
    for j in range(len(columns)):
        # Each dropped column leaves one more entry below the diagonal of the later ones.
        block = r[len(kept) : j + 1, j:]
        orthogonal_norm = np.linalg.norm(block[:, 0])
        if orthogonal_norm > _TOLERANCE * norms[j]:
            kept.append(j)
            if len(block) > 1:
                reflector = block[:, 0].copy()
                reflector[0] += np.copysign(orthogonal_norm, reflector[0])
                block -= np.outer(reflector, 2 / (reflector @ reflector) * (reflector @ block))
    rows = r[: len(kept)]
    coefficients = solve_triangular(rows[:, kept], rows[:, -1]) * scales[-1] / scales[kept]
    fitted = sum(columns[j] * c for j, c in zip(kept, coefficients, strict=True))
    return kept, coefficients, target - fitted
