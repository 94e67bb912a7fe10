"""Whatever `jax.hessian` accepts is accepted, with the same value, and is compiled once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import laplace_jax as lj
from laplace_jax.tracing.capture import trace_function
from laplace_jax.tracing.latents import describe_latents
from laplace_jax.tracing.logaddexp import is_logaddexp
from laplace_jax.tracing.program import trace_program

pytestmark = pytest.mark.compile_bound

LOG_SQRT_2PI = np.log(2 * np.pi) / 2


def trace_log_density(function, x=0.0, *args):
    def call(x, args, _):
        return function(x, *args)

    return trace_function(call, "log_f", describe_latents(x, args), args, None)


def compute_laplace_value(log_f, x):
    """Undamped Newton steps and the Laplace formula, in plain JAX."""
    expand = jax.jit(lambda x: (log_f(x), *jax.jvp(jax.grad(log_f), (x,), (1.0,))))
    for _ in range(40):
        value, gradient, hessian = expand(x)
        x = float(x - gradient / hessian)
    return value + LOG_SQRT_2PI - np.log(-hessian) / 2


def create_scaled_identity(scale_tangent):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda x, dx: (x[0], scale_tangent(x[0]) * dx[0]))
    return identity


def create_quadratic(helper):
    quadratic = jax.custom_jvp(lambda x: -(x**2) / 2)
    quadratic.defjvp(lambda x, dx: (quadratic(*x), -helper(*x) * dx[0]))
    return quadratic


def test_rule_that_reads_a_modified_array():
    def create(precision):
        return create_quadratic(lambda x: (precision * x).sum())

    precision = np.array([0.5, 0.5])
    log_f = create(precision)
    assert_allclose(lj.integrate(log_f, 0.0).covariance, 1)
    precision *= 4
    assert_allclose(lj.integrate(log_f, 0.0).covariance, 1 / 4)

    # The first program aliases the modified array, so it must not serve the original values.
    def compute_variance(scale):
        log_f = create(np.array([0.5, 0.5]))
        return lj.integrate(lambda x: log_f(x), 0.0 * scale).covariance[0, 0]

    assert_allclose(jax.vmap(compute_variance)(np.ones(2)), 1)


def test_helper_with_its_own_rule_is_part_of_the_key():
    for k in (1.0, 4.0):
        log_f = create_quadratic(create_scaled_identity(lambda _, k=k: k))
        assert_allclose(lj.integrate(log_f, 0.0).log_value, LOG_SQRT_2PI - np.log(k) / 2)


@pytest.mark.parametrize("depth", range(1, 6))
def test_rules_are_compared_to_the_sixth_order(depth):
    def create_program(k):
        helper = create_scaled_identity(lambda _: k)
        for _ in range(depth - 1):
            helper = create_scaled_identity(helper)
        return trace_log_density(create_quadratic(helper)).program

    assert create_program(1.0) == create_program(1.0)
    assert create_program(1.0) != create_program(4.0)


def accumulate_in_ref(x):
    accumulator = jax.new_ref(jnp.zeros(()))
    accumulator[...] += 5 * x - jnp.exp(x)
    return accumulator[...] - x**2 / 2


def accumulate_in_loop(x):
    accumulator = jax.new_ref(jnp.ones(2))
    before = accumulator[1]

    def add_term(i, _):
        accumulator[i] += 2 * x - jnp.exp(x)

    lax.fori_loop(0, 2, add_term, None)
    return accumulator[...].sum() + before


def draw_with_legacy_threefry(x):
    with jax.threefry_partitionable(False):
        first = jax.random.normal(jax.random.key(0), (3,))
    return -((x - first) ** 2).sum() + x * jax.random.normal(jax.random.key(0), (3,))[1]


def solve_cubic(x):
    def run_newton(residual, y):
        return lax.fori_loop(0, 30, lambda _, y: y - residual(y) / (3 * y**2 + 1), y)

    root = lax.custom_root(lambda y: y**3 + y - x, 0.0 * x, run_newton, lambda g, y: y / g(1.0))
    return root - x**2 / 2


def apply_rule_to_tangent(x):
    double = create_scaled_identity(lambda _: 1.0)
    exp = jax.custom_jvp(jnp.exp)
    exp.defjvp(lambda x, dx: (exp(*x), exp(*x) * double(dx[0])))
    return 3 * x - exp(x)


def create_custom_vjp_exp(calls_itself, transform_cotangent=lambda cotangent: cotangent):
    exp = jax.custom_vjp(lambda x: lax.stop_gradient(jnp.exp(x)))
    forward = exp if calls_itself else jnp.exp
    exp.defvjp(lambda x: (forward(x),) * 2, lambda y, dy: (y * transform_cotangent(dy),))
    return exp


def iterate_fixed_point(function, start):
    def advance(state):
        return state[0] + 1, function(state[1])

    return lax.while_loop(lambda state: state[0] < 60, advance, (0, start))[1]


def solve_with_adjoint_loop(x):
    def solve(x):
        return iterate_fixed_point(lambda y: jnp.cos(y) / 2 + x, x)

    def pull_back(y, dy):
        return (iterate_fixed_point(lambda u: dy - u * jnp.sin(y) / 2, dy),)

    fixed_point = jax.custom_vjp(solve)
    fixed_point.defvjp(lambda x: (solve(x),) * 2, pull_back)
    return -(fixed_point(x) ** 2) - x**2


def call_debug_callback(x):
    jax.debug.callback(lambda value, label: None, x, "label")
    return 2 * x - jnp.exp(x)


def call_pure_callback(x):
    exp = jax.custom_jvp(
        lambda x: jax.pure_callback(lambda x: np.exp(x), x, x, vmap_method="expand_dims")
    )
    exp.defjvp(lambda x, dx: (exp(*x), exp(*x) * dx[0]))
    return 2 * x - exp(x)


FUNCTIONS = {
    "ref": accumulate_in_ref,
    "ref in a loop": accumulate_in_loop,
    "equation context": draw_with_legacy_threefry,
    "custom_root": solve_cubic,
    "debug callback": call_debug_callback,
    "pure callback": call_pure_callback,
    "rule applied to a tangent": apply_rule_to_tangent,
    "rule with its own primal": lambda x: -(create_scaled_identity(lambda _: 3.0)(x) ** 2),
    "complex power": lambda x: x - ((x + 1j) ** 2.0).real,
    "custom_vjp": lambda x: 3 * x - create_custom_vjp_exp(False)(x),
    "custom_vjp that clips": lambda x: (
        3 * x - 2 * create_custom_vjp_exp(False, lambda dy: jnp.clip(dy, -1.999, 1.999))(x)
    ),
    "custom_vjp with loops": solve_with_adjoint_loop,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_matches_plain_jax_and_the_program_is_reused(name):
    log_f = FUNCTIONS[name]
    expected = compute_laplace_value(log_f, 0.5)
    assert_allclose(lj.integrate(log_f, 0.5).log_value, expected, rtol=1e-9)
    assert trace_log_density(log_f).program == trace_log_density(log_f).program


def test_closed_over_ref_is_read_on_each_call():
    precision = jax.new_ref(jnp.array(2.0))
    for value in (2.0, 4.0):
        precision[...] = value
        assert_allclose(
            lj.integrate(lambda x: -precision[...] * x**2 / 2, 0.0).covariance, 1 / value
        )


def test_callbacks_with_other_closures_are_not_shared():
    def create_program(values):
        def log_f(x):
            jax.debug.callback(lambda value: values.append(value), x)
            return -(x**2)

        return trace_log_density(log_f).program

    values = []
    assert create_program(values) == create_program(values)
    assert create_program(values) != create_program([])


@pytest.mark.parametrize("calls_itself", [False, True])
def test_custom_vjp_in_a_fit_and_at_higher_orders(calls_itself):
    exp = create_custom_vjp_exp(calls_itself)

    def compute_log_gamma(a):
        method = lj.Laplace(correction=True)
        return lj.integrate(lambda x: a * x - exp(x), 0.0, method=method).log_value

    expected = np.log(4) - 1 / 8 - 1 / (12 * 16)
    assert_allclose(jax.jit(jax.grad(compute_log_gamma))(4.0), expected, rtol=1e-9)

    model = lj.Model(lambda b, p, y: -((y - b) ** 2) / 2 - (exp(p) - b) ** 2 / 2 + 0 * exp(b), 0.0)
    fit = lj.fit(model, 0.0, np.array([1.0, 2.0, 6.0]), lj.Laplace())
    assert_allclose(fit.params, np.log(3), rtol=1e-5)


def test_custom_vjp_without_second_derivative_is_reported():
    def copy_on_host(x):
        return jax.pure_callback(np.copy, x, x, vmap_method="expand_dims")

    exp = create_custom_vjp_exp(True, copy_on_host)
    with pytest.raises(TypeError, match="custom_vjp function whose rules cannot be differentiated"):
        lj.integrate(lambda x: x - exp(x), 0.0)
    # Outside the latents' path, reverse mode suffices.
    slope = jax.grad(lambda a: lj.integrate(lambda x, a: exp(a) - x**2, 0.0, a).log_value)(1.0)
    assert_allclose(slope, np.e)


def test_custom_jvp3_flag_keeps_the_rewrite_and_the_keys():
    jax.config.update("jax_custom_jvp3", True)
    try:
        steps = trace_program(jax.nn.softplus, 1.0).program.steps
        assert any(is_logaddexp(step.operation) for step in steps)
        first, second, third = (
            trace_log_density(create_quadratic(create_scaled_identity(lambda _, k=k: k))).program
            for k in (1.0, 1.0, 4.0)
        )
        assert first == second != third
        result = lj.integrate(lambda x: x - 2 * jax.nn.softplus(x), 1.0)
        assert_allclose(result.log_value, np.log(np.sqrt(4 * np.pi) / 4))
    finally:
        jax.config.update("jax_custom_jvp3", False)


@pytest.mark.parametrize(
    "method", [lj.Laplace(True), lj.Quadrature(40), lj.Importance(jax.random.key(0), 64)], ids=str
)
def test_strict_dtype_promotion(method):
    def compute_value(a):
        return lj.integrate(lambda x: a * x - jnp.exp(x), 0.0, method=method).log_value

    with jax.numpy_dtype_promotion("strict"):
        actual = jax.jit(jax.value_and_grad(compute_value))(6.0)
    assert_allclose(actual, [np.log(120), jax.scipy.special.digamma(6.0)], rtol=0.05)


@pytest.mark.parametrize("latent_count", [20_000, 100_000])
def test_too_many_latents_are_rejected_before_tracing(latent_count):
    def log_f(*_):
        raise AssertionError("The function was traced.")

    start, data = np.zeros(latent_count), np.zeros(2)
    model = lj.Model(log_f, start)
    for call in (
        lambda: lj.integrate(log_f, start),
        lambda: lj.expectation(log_f, log_f, start),
        lambda: lj.diagnose(log_f, start),
        lambda: lj.marginal(model, 0.0, data),
        lambda: lj.fit(model, 0.0, data),
    ):
        with pytest.raises(ValueError, match=f"{latent_count:,} latent variables.* 10,000"):
            call()
