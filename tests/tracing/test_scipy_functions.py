"""Every function of `jax.scipy.stats` and `jax.scipy.special` is unchanged by tracing."""

import inspect
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose

from laplace_jax.tracing.capture import trace_function
from laplace_jax.tracing.latents import describe_latents

pytestmark = pytest.mark.compile_bound

# By parameter name. An integer is passed as it is, and a float is multiplied by a latent.
ARGUMENTS = {"k": 1, "n": 3, "N": 4, "d": 2, "v": 1, "a": 1.3, "b": 2.1, "df": 3.5, "beta": 1.7}
DEFAULT_ARGUMENT = 0.4
CALLS = {
    "special.bernoulli": lambda f, x: f(4) * x[0] ** 2,
    "special.betainc": lambda f, x: f(1.3, 2.1, 0.4 * x[0]),
    "special.betaincinv": lambda f, x: f(1.3, 2.1, 0.4 * x[0]),
    "special.factorial": lambda f, x: f(x[0]),
    "special.ndtri_exp": lambda f, x: f(-x[0]),
    "special.sph_harm_y": lambda f, x: f(np.array([2]), np.array([1]), x[:1], x[1:2], n_max=2),
    "special.wofz": lambda f, x: f(x[0] + 1j * x[1]),
    "special.zeta": lambda f, x: f(2.5, x[0]),
    "stats.gaussian_kde": lambda f, x: f(x).logpdf(np.array([0.9])),
    "stats.mode": lambda f, x: f(x).mode,
}
CALLS |= dict.fromkeys(
    ["special.log_softmax", "special.logsumexp", "special.softmax", "stats.rankdata", "stats.sem"],
    lambda f, x: f(x),
)
VECTOR_CALLS = {
    "dirichlet": lambda f, x: f(x / x.sum(), 2 * x),
    "multinomial": lambda f, x: f(np.array([1, 0, 2, 1]), 4, x / x.sum()),
    "multivariate_normal": lambda f, x: f(x[:2], x[2:], jnp.outer(x[:2], x[:2]) + np.eye(2)),
    "pareto": lambda f, x: f(0.4 * x[0], 2 * x[1], -x[2]),
    "truncnorm": lambda f, x: f(0.4 * x[0], -x[1], 2 * x[2], 0.1, x[3]),
}


def list_functions():
    modules = {"special": special, "stats": stats}
    modules |= {name: x for name, x in vars(stats).items() if isinstance(x, ModuleType)}
    return {
        f"{prefix}.{name}": function
        for prefix, module in modules.items()
        for name, function in vars(module).items()
        if callable(function) and not name.startswith("_")
    }


FUNCTIONS = list_functions()


def call_function(name, x):
    function, module = FUNCTIONS[name], name.split(".")[0]
    if call := CALLS.get(name, VECTOR_CALLS.get(module)):
        return call(function, x)
    parameters = inspect.signature(function).parameters.values()
    values = [ARGUMENTS.get(p.name, DEFAULT_ARGUMENT) for p in parameters if p.default is p.empty]
    if module in {"beta", "gamma", "chi2"} and not name.endswith("pdf"):
        # JAX has no second derivative in these shapes.
        return function(values[0] * x[0], *values[1:])
    if name.startswith("special.gammainc") or name == "gennorm.cdf":
        return function(*(value if value > 1 else value * x[0] for value in values))
    return function(*(v if isinstance(v, int) else v * x[i] for i, v in enumerate(values)))


def compute_derivatives(function):
    """The value, the gradient and a product with the Hessian."""
    point, direction = jnp.array([1.0, 1.1, 0.9, 1.2]), jnp.array([0.3, -0.5, 0.7, 0.2])
    return np.hstack(jax.tree.leaves(jax.jvp(jax.value_and_grad(function), (point,), (direction,))))


# `jax.hessian` itself fails on these.
FAILING_IN_JAX = {"gumbel_l.ppf", "gumbel_r.ppf"}


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - FAILING_IN_JAX))
def test_traced_function_matches_plain_jax(name):
    def evaluate(x, *_):
        return sum(jnp.sin(jnp.real(y)).sum() for y in jax.tree.leaves(call_function(name, x)))

    # `poisson.entropy` relies on rank promotion.
    with jax.numpy_rank_promotion("allow"):
        traced = trace_function(evaluate, "log_f", describe_latents(np.ones(4), ()), (), None)
        # Without their inner `jit`, distributions share the compilations of their primitives.
        # Special functions keep it, since their loops would otherwise run in Python.
        with jax.disable_jit(not name.startswith("special.")):
            expected = compute_derivatives(evaluate)
        actual = compute_derivatives(lambda x: traced(tuple(x)))
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-12, equal_nan=False)
