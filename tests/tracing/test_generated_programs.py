"""Generated programs keep their values and three derivatives through every rewrite."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import solve_triangular
from numpy.testing import assert_allclose

from laplace_jax.tracing.capture import trace_function
from laplace_jax.tracing.latents import describe_latents
from laplace_jax.tracing.parameters import bind_parameters, compute_offsets
from laplace_jax.tracing.replay import hoist_invariants
from laplace_jax.tracing.schedule import evaluate_with_barriers

pytestmark = pytest.mark.compile_bound

MATRIX = np.array([[2.0, 0.3], [-0.4, 1.5]])


def accumulate(a, b):
    accumulator = jax.new_ref(jnp.ones(4))
    before = accumulator[...]
    accumulator[...] += a
    accumulator[1] = b[2]
    return accumulator[...] - before / 2


def solve(a, b, flags):
    matrix = jnp.tanh(a).reshape(2, 2) + 3 * np.eye(2)
    left_side, lower, transpose_a, unit_diagonal = map(bool, flags)
    solution = lax.linalg.triangular_solve(
        matrix,
        b[:2].reshape((2, 1) if left_side else (1, 2)),
        left_side=left_side,
        lower=lower,
        transpose_a=transpose_a,
        unit_diagonal=unit_diagonal,
    )
    return jnp.concatenate([solution.ravel(), solve_triangular(MATRIX, b[2:])])


def contract(a, b, flags):
    dimensions = ((int(flags[0]),), (int(flags[1]),)), ((), ())
    return lax.dot_general(a.reshape(2, 2), b.reshape(2, 2), dimensions).ravel()


# Each maps two vectors of four entries, and four random bits, to another such vector.
POLYNOMIAL_STEPS = [
    lambda a, b, _: a * b,
    lambda a, b, _: a - b[::-1] / 2,
    lambda a, _, f: lax.broadcast_in_dim(a.reshape(2, 2), (2, 2, 1), (f[0], 1 - f[0])).ravel(),
    lambda a, _, f: lax.reshape(a.reshape(2, 2), (4,), (f[0], 1 - f[0])),
    lambda a, b, f: jnp.stack([a[::2], b[1:3]], f[0]).ravel(),
    lambda a, b, f: jnp.concatenate(jnp.unstack(a.reshape(2, 2), axis=f[0])[::-1]) + b[3],
    lambda a, b, f: jnp.concatenate([*jnp.split(a[:3], [1 + f[0]])[::-1], b.sum()[None]]),
    lambda a, b, f: jnp.tile(a.reshape(2, 2).sum(f[0]), 2) + jnp.cumsum(b),
    lambda a, _, f: (a / 2) ** float(f[0] + f[1] + f[2]),
    lambda a, b, _: jnp.concatenate([a, b]) @ np.linspace(-1, 1, 8) + jnp.zeros(4),
    contract,
]
OTHER_STEPS = [
    lambda a, b, f: jnp.logaddexp(a, b[0] if f[0] else b),
    lambda a, _, f: jax.nn.softplus(a) if f[0] else jax.nn.log_sigmoid(a),
    lambda a, _, f: (2 + jnp.sin(a)) ** (-2.0 if f[0] else 1.5),
    lambda a, b, _: (0.1 + (a * b) ** 2) ** jnp.tanh(b),
    lambda a, b, _: jnp.sqrt(jnp.square(a * jnp.exp(jnp.tanh(b)))) / (2 + jnp.cos(a)),
    lambda a, b, _: jnp.where(a > b, jnp.sin(a), jnp.maximum(b, 0.1)),
    lambda a, b, _: ((a + 1j * b) ** 2.0).imag / 4,
    lambda a, b, _: lax.scan(lambda c, v: (jax.nn.softplus(c * v), c), a[0], b)[1],
    lambda a, b, _: lax.cond(a[0] > 0, jnp.tanh, jnp.cos, b),
    lambda a, b, _: jax.checkpoint(jnp.sin)(a) + b[jnp.argmax(a)],
    lambda a, b, _: accumulate(a, b),
    solve,
]
STEPS = POLYNOMIAL_STEPS + OTHER_STEPS


def generate_function(rng, steps):
    """A function of the latents, parameters and data, to whose value every step contributes."""
    choices = [
        (step, rng.integers(3 + i, size=2), rng.integers(2, size=4).tolist())
        for i, step in enumerate(steps)
    ]
    weights = rng.normal(size=(len(steps), 4))

    def function(x, parameters, data):
        values = [x, parameters, data]
        for step, (i, j), flags in choices:
            values.append(step(values[i], values[j], flags))
        return sum(value @ weight for value, weight in zip(values[3:], weights, strict=True))

    return function


def compute_derivatives(function, point, direction, compute_gradient=jax.grad):
    """The value, the gradient and the first two derivatives of both along `direction`."""

    def differentiate(function):
        return lambda point: jax.jvp(function, (point,), (direction,))

    def evaluate(point):
        return function(point), compute_gradient(function)(point)

    return np.hstack(jax.tree.leaves(differentiate(differentiate(evaluate))(point)))


def trace_log_density(function, x, parameters, data):
    traced = trace_function(function, "log_f", describe_latents(x, ()), parameters, data)
    return traced, traced.select_inputs(data)


# Run eagerly, the programs share the compilations of their primitives.
@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_rewrites_match_plain_jax(seed):
    rng = np.random.default_rng(seed)
    function = generate_function(rng, [STEPS[seed], *rng.choice(STEPS, 3), STEPS[seed]])
    point, direction, data = rng.normal(size=8), rng.normal(size=8), rng.normal(size=4)
    traced, leaves = trace_log_density(function, point[:4], point[4:], data)

    def evaluate_unpacked(point):
        return replace(traced, shared=[point[4:]])(tuple(point[:4]), leaves)

    def evaluate_partially_and_hoisted(point):
        bound_function = bind_parameters(traced, point[4:])
        return hoist_invariants(lambda x: bound_function(x, leaves), point[:4])(point[:4])

    def evaluate_directly(point):
        return function(point[:4], point[4:], jnp.asarray(data))

    # By forward mode, since JAX's reverse rule is wrong for a broadcast that transposes.
    with jax.disable_jit():
        expected = compute_derivatives(evaluate_directly, point, direction, jax.jacfwd)
    for rewritten in (evaluate_unpacked, evaluate_partially_and_hoisted):
        actual = compute_derivatives(rewritten, point, direction)
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-10, equal_nan=False)

    # The path of a fit's scores: perturbed parameters, and a scheduled gradient.
    linearized = bind_parameters(traced, jnp.asarray(point[4:]), with_jacobian=True)

    def evaluate_perturbed(z):
        offsets = compute_offsets(linearized, z[4:])
        return linearized(tuple(z[:4] + point[:4]), leaves, offsets)

    gradient = evaluate_with_barriers(jax.grad(evaluate_perturbed), np.zeros(8))
    assert_allclose(gradient, expected[1:9], rtol=1e-9, atol=1e-10)


def test_scheduled_function_keeps_its_derivative_rules():
    def evaluate(x):
        traced, _ = trace_log_density(lambda x, *_: jax.nn.softplus(x).prod(), x, (), None)
        return traced(x) + lax.stop_gradient(x[0] ** 3)

    def evaluate_directly(x):
        return jax.nn.softplus(x).prod() + lax.stop_gradient(x[0] ** 3)

    point, direction = np.array([0.0, 1.0]), np.array([0.5, -1.0])
    actual = compute_derivatives(lambda x: evaluate_with_barriers(evaluate, x), point, direction)
    assert_allclose(actual, compute_derivatives(evaluate_directly, point, direction), atol=1e-14)


def test_programs_classified_as_quadratic_have_no_third_derivative():
    rng, is_quadratic = np.random.default_rng(0), []
    for index in range(60):
        function = generate_function(
            rng, [*rng.choice(POLYNOMIAL_STEPS, 2), STEPS[index % len(STEPS)]]
        )
        x, direction, parameters, data = jnp.asarray(rng.normal(size=(4, 4)))
        is_quadratic.append(trace_log_density(function, x, parameters, data)[0].is_quadratic)
        if is_quadratic[-1]:
            values = [function(x + step * direction, parameters, data) for step in range(-2, 3)]
            assert_allclose(np.diff(values, 3), 0, atol=1e-9)
    assert 15 < sum(is_quadratic) < 55
