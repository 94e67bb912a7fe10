"""Reference values from NumPy and SciPy, independent of the package's algorithms."""

import numpy as np
from scipy import integrate, optimize, special

import laplace_jax as lj

METHODS = [lj.Laplace(), lj.Laplace(correction=True), lj.Quadrature(9)]


def compute_central_differences(function, x, step=1e-5):
    """The Jacobian, with the argument's axis last."""
    columns = [function(x + step * e) - function(x - step * e) for e in np.eye(len(x))]
    return np.stack(columns, axis=-1) / (2 * step)


def integrate_poisson_cluster(y, offset, sd):
    """Laplace value, exact value and mode for y ~ Poisson(exp(offset + b)), b ~ N(0, sd²)."""

    def log_integrand(b):
        rows = y * (offset + b) - np.exp(offset + b) - special.gammaln(y + 1)
        return rows.sum() - 0.5 * (b / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))

    rate = np.exp(offset).sum()
    mode = optimize.brentq(lambda b: y.sum() - rate * np.exp(b) - b / sd**2, -30, 30, xtol=1e-14)
    scale = (rate * np.exp(mode) + sd**-2) ** -0.5
    integral = integrate.quad(
        lambda z: np.exp(log_integrand(mode + scale * z) - log_integrand(mode)), -30, 15, points=[0]
    )[0]
    return (
        log_integrand(mode) + np.log(scale * np.sqrt(2 * np.pi)),
        log_integrand(mode) + np.log(scale * integral),
        mode,
    )
