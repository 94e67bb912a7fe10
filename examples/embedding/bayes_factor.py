"""Do two sets of counts share one rate? A Bayes factor, against its closed form."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import gamma
from scipy.special import gammaln

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

counts = np.array([[3, 5, 2, 4, 6, 3], [7, 9, 4, 8, 6, 10]])


def log_joint(log_rates: jax.Array) -> jax.Array:
    """One rate or two, each with a Gamma(2, 1) prior. The last term is the Jacobian of exp."""
    likelihood = lj.families.Poisson(log_rates[:, None]).log_prob(counts).sum()
    return likelihood + (gamma.logpdf(jnp.exp(log_rates), 2) + log_rates).sum()


corrected = lj.Laplace(correction=True)
one, two = (lj.integrate(log_joint, np.zeros(k), method=corrected).log_value for k in (1, 2))
print(f"Bayes factor for two rates: {np.exp(two - one):.4f}")


def conjugate(y: np.ndarray) -> float:
    return gammaln(2 + y.sum()) - (2 + y.sum()) * np.log(1 + y.size)


exact = conjugate(counts[0]) + conjugate(counts[1]) - conjugate(counts)
np.testing.assert_allclose(two - one, exact, rtol=0, atol=1e-6)
