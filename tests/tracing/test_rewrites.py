"""Tracing and rewriting a user's function changes neither its value nor its derivatives."""

import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import log_ndtr, xlogy
from jax.scipy.stats import multivariate_normal
from numpy.testing import assert_allclose

import laplace_jax as lj
from laplace_jax.tracing.capture import trace_function
from laplace_jax.tracing.latents import describe_latents
from laplace_jax.tracing.logaddexp import is_logaddexp, logaddexp
from laplace_jax.tracing.program import trace_program

pytestmark = pytest.mark.compile_bound

MATRIX = np.array([[2.0, 0.3, -0.5], [0.4, 1.5, 0.2], [-0.1, 0.7, 1.8]])
WEIGHTS = np.array([1.0, -2.0, 0.5])

REWRITTEN = {
    "unpacking": lambda x: (lambda a, b, c: a * b / c)(*jnp.exp(x + WEIGHTS)),
    "slices": lambda x: x[::2] @ x[1:] + x[-1] * x[::-1][1],
    "matrices": lambda x: (
        jnp.sin(x @ MATRIX) @ (MATRIX @ x) + jnp.outer(x[:2], x[1:]).sum(1) @ x[:2]
    ),
    "small matrix": lambda x: (jnp.append(x, 2.0).reshape(2, 2) @ MATRIX[:2, :2] ** 2)[0] @ x[:2],
    "joins": lambda x: jnp.concatenate([x**2, jnp.stack([x[0], 3.0]), WEIGHTS]) @ np.arange(8.0),
    "split": lambda x: jnp.split(jnp.tanh(x), [1])[1].prod(),
    "where": lambda x: jnp.where(x > 0.5, x**3, -x).sum() + jnp.max(x**2),
    "broadcast": lambda x: jnp.cos(x[:1] * np.arange(7.0)).sum() + (x[None] * MATRIX).var(),
    "normal": lambda x: multivariate_normal.logpdf(x, WEIGHTS, MATRIX @ MATRIX.T),
    "softplus": lambda x: (
        jax.nn.softplus(x).prod() + jax.nn.log_sigmoid(x[0] * np.arange(6.0)).sum()
    ),
    "logaddexp": lambda x: jnp.logaddexp(x[0], x[1] * x[2]) + jnp.logaddexp(-np.inf, x[0] ** 2),
    "powers": lambda x: (x**2.0).sum() + x[0] ** -3.0 + x[0] ** 1.5 + x[0] ** x[1],
    "custom rules": lambda x: xlogy(x[0], x[2]) + log_ndtr(x).sum(),
    "scan": lambda x: jax.lax.scan(lambda c, v: (jnp.sin(c * v), None), x[0], x)[0],
    "integers": lambda x: (x * np.arange(3)).sum() * (x @ np.arange(3)) * (x > 0.5).sum(),
} | {
    f"solve {lower} {trans}": lambda x, lower=lower, trans=trans: (
        (
            solve_triangular(
                MATRIX, x, lower=lower, trans=trans, unit_diagonal=bool(trans and lower)
            )
            ** 3
        )
        @ WEIGHTS
    )
    for lower in (True, False)
    for trans in (0, 1)
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewriting_keeps_values_and_derivatives(name):
    function, x = REWRITTEN[name], np.array([0.7, 0.2, 1.3])
    traced = trace_function(lambda x, *_: function(x), "f", describe_latents(x, ()), (), None)

    def compute_derivatives(f):
        return jax.jit(lambda x: (f(x), jax.grad(f)(x), jax.hessian(f)(x)))(x)

    actual = compute_derivatives(lambda x: traced(tuple(x)))
    chex.assert_trees_all_close(actual, compute_derivatives(function), rtol=1e-11, atol=1e-13)


def test_softplus_derivatives_keep_relative_accuracy_in_the_tails():
    points = np.array([-200.0, -40, -3, 0, 1e-3, 2, 40, 200])

    def derivative(x):
        return logaddexp(x, jnp.zeros_like(x))

    with mpmath.workdps(150):
        for order in range(6):
            exact = [mpmath.diff(lambda x: mpmath.log1p(mpmath.exp(x)), x, order) for x in points]
            actual = jax.jit(jax.vmap(derivative))(points)
            assert_allclose(actual, np.array(exact, float), rtol=1e-12, atol=1e-140)
            derivative = jax.grad(derivative)


def test_only_jaxs_own_logaddexp_is_replaced():
    @jax.custom_jvp
    def logaddexp(a, b):
        return a * b

    logaddexp.defjvp(lambda p, t: (p[0] * p[1], p[0] * t[1] + p[1] * t[0]))

    def is_replaced(function):
        return any(
            is_logaddexp(step.operation) for step in trace_program(function, 1.0).program.steps
        )

    assert is_replaced(jax.nn.softplus)
    assert is_replaced(jax.nn.log_sigmoid)
    assert is_replaced(lambda x: jnp.logaddexp(x, np.ones(3, np.float32)))
    assert not is_replaced(lambda x: logaddexp(x, x))


def test_float_powers_are_smooth_at_zero():
    result = lj.integrate(lambda x: -(x**2.0) / 2 - x**4.0 / 30, 0.0, method=lj.Laplace(True))
    assert_allclose(result.correction, -0.1, rtol=1e-12)


def test_eager_calls_reuse_their_compilation_and_are_never_stale(compilations):
    state = {"precision": 1.0, "mean": np.zeros(2)}

    def log_f(x):
        return -state["precision"] / 2 * ((x - state["mean"]) ** 2).sum() + 0 * log_ndtr(x[0])

    lj.integrate(log_f, np.zeros(2))
    assert compilations
    compilations.clear()
    for precision in [2.0, 3.0, 7.5]:
        state["precision"] = precision
        state["mean"] += 1
        for function in (log_f, lambda x: log_f(x)):
            result = lj.integrate(function, np.zeros(2))
            assert_allclose(result.log_value, np.log(2 * np.pi / precision), atol=1e-12)
            assert_allclose(result.mode, state["mean"], atol=1e-12)
    assert not compilations


def test_values_inside_loops_and_derivative_rules_are_not_stale():
    def make_loop_density(rate):
        return lambda x: jax.lax.fori_loop(0, 2, lambda _, total: total - rate * x**2, 0.0)

    def make_custom_jvp_density(rate):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvp(lambda p, t: (square(*p), 4 * rate * p[0] * t[0]))
        return lambda x: -square(x)

    for make in (make_loop_density, make_custom_jvp_density):
        for rate in (1.0, 2.0):
            assert_allclose(lj.integrate(make(rate), 0.0).covariance, 1 / (4 * rate))


def test_the_function_is_traced_once_per_call():
    log_f = chex.assert_max_traces(lambda x, a: a * x - jnp.exp(x), n=1)
    gradient = jax.jit(
        jax.grad(lambda a: lj.integrate(log_f, 0.0, a, method=lj.Laplace(True)).log_value)
    )
    for a in (3.0, 4.0):
        assert_allclose(gradient(a), np.log(a) - 0.5 / a - 1 / (12 * a**2), rtol=1e-9)


def test_caches_keep_neither_data_nor_tracers():
    def integrate_closed_over_array():
        y = jnp.arange(5.0)
        lj.integrate(lambda x: -((x - y) ** 2).sum() / 3, 0.0)
        return weakref.ref(y)

    reference = integrate_closed_over_array()
    gc.collect()
    assert reference() is None
    with jax.checking_leaks():
        jax.jit(
            lambda a: lj.integrate(lambda x: -a * jax.nn.softplus(x) - x**2, 0.0).log_value
        ).trace(1.0)
