"""The mode search converges on ill-behaved integrands, or returns NaN and a failure status."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import special, stats

import laplace_jax as lj
from laplace_jax import Status
from tests.support.oracles import METHODS

pytestmark = pytest.mark.compile_bound

LOG_SQRT_2PI = np.log(2 * np.pi) / 2


def assert_fails(result, status):
    assert Status(int(result.status)) == status
    assert not result.ok
    assert np.isnan(result.log_value)
    assert status.message in repr(result)
    with pytest.raises(lj.IntegrationError, match=status.name):
        result.raise_for_status()


@pytest.mark.parametrize("start", [0.0, 1.0, 1e-6, -300.0, 0.3, 0.1 * 3])
@pytest.mark.parametrize("power", [4, 6])
def test_flat_maxima(start, power):
    for centre, scale in [(0.0, 1.0), (0.3, 1.0), (0.3, 1e8), (0.0, 1e-8)]:
        assert_fails(
            lj.integrate(lambda x, c, s: -s * (x - c) ** power, start, centre, scale), Status.FLAT
        )


@pytest.mark.parametrize(
    ("log_f", "starts"),
    [
        (lambda x: -((x[0] + x[1]) ** 4) - (x[0] - x[1]) ** 2, [[0, 0], [1, 0.3]]),
        (lambda x: -((0.3 * x[0] + 0.7 * x[1]) ** 2), [[0, 0], [1, 0.3]]),
        (lambda x: -(x[0] ** 2) + 0 * x[1], [[0, 0], [1, 0.3]]),
        (lambda x: -((x[0] - 0.3) ** 4) - x[1] ** 2, [[0.1 * 3, 2]]),
        (lambda x: -jnp.exp(-x[0]), [[0], [-5]]),
        (lambda x: 1 - jnp.cos(x[0]) - x[0] ** 2 / 2, [[0], [1]]),
        (lambda x: -(jnp.abs(x[0]) ** 2.5), [[1]]),
    ],
)
def test_a_singular_hessian_is_flat(log_f, starts):
    for start in starts:
        assert_fails(lj.integrate(log_f, np.array(start, float)), Status.FLAT)


@pytest.mark.parametrize(
    ("log_f", "start", "solver", "status"),
    [
        (lambda x, a: a * x, 0.0, lj.Newton(), Status.NO_MAXIMUM),
        (lambda x, a: a * x**2, 0.0, lj.Newton(), Status.NO_MAXIMUM),
        (lambda x, a: a * jnp.log(x), 1.0, lj.Newton(), Status.NO_MAXIMUM),
        (lambda x, a: a * jnp.log(x) - x, -1.0, lj.Newton(), Status.NONFINITE_START),
        (lambda x, a: a * x - jnp.exp(x), 5.0, lj.Newton(max_steps=2), Status.MAX_STEPS),
        (lambda x, a: -a * jnp.abs(x) - x**2, 0.7, lj.Newton(), Status.STALLED),
    ],
)
def test_each_failure_has_its_status_and_nan_derivatives(log_f, start, solver, status):
    def compute_value(a):
        result = lj.integrate(log_f, start, a, solver=solver)
        return result.log_value, result

    gradient, result = jax.jit(jax.grad(compute_value, has_aux=True))(2.0)
    assert_fails(result, status)
    assert np.isnan([gradient, result.mode, result.covariance[0, 0]]).all()


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_second_derivatives_of_a_failure_are_nan(method):
    def compute_value(a):
        return lj.integrate(
            lambda x: -(x**2) - a * x**4, 0.0, method=method, bounds=(1, 2)
        ).log_value

    assert np.isnan(jax.jit(jax.hessian(compute_value))(0.1))


def test_escapes_a_minimum_for_a_mode():
    result = lj.integrate(lambda u: norm.logpdf(u) + norm.logpdf(4, u**2, 0.5), 0.0)
    assert_allclose(abs(result.mode), np.sqrt(3.875), rtol=1e-10)


@pytest.mark.parametrize(
    ("log_f", "q", "maximum"),
    [
        (lambda x: x[0] ** 2 - x[0] ** 4 - x[1] ** 2, 2, 1 / 4),
        (lambda x: x[0] * x[1] - (x**4).sum(), 2, 1 / 8),
        (lambda x: 3 * x[0] * x[1] - x @ x - (x[0] + x[1]) ** 4, 2, 1 / 64),
        (lambda x: 1e-12 * x[0] ** 2 - 1e-24 * x[0] ** 4 - 1e12 * x[1] ** 2, 2, 1 / 4),
        (lambda x: -(x[0] ** 3) - x[0] ** 4, 1, 27 / 256),
        (lambda x: x[0] ** 4 - x[0] ** 6, 1, 4 / 27),
        (lambda x: -((x**2 - 1) ** 2).sum(), 8, 0),
    ],
)
def test_escapes_saddles_and_inflections(log_f, q, maximum):
    result = lj.integrate(log_f, np.zeros(q))
    result.raise_for_status()
    assert_allclose(log_f(result.mode), maximum, atol=1e-12)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_mode_on_or_beyond_a_bound(method):
    for lower in [0.0, 0.5]:
        result = lj.integrate(norm.logpdf, 1.0, bounds=(lower, None), method=method)
        assert_fails(result, Status.MODE_ON_BOUND)


def test_mode_just_inside_a_bound():
    assert_fails(lj.integrate(norm.logpdf, 1.0, bounds=(-0.1, None)), Status.MASS_OUTSIDE_BOUNDS)
    quadrature = lj.integrate(norm.logpdf, 1.0, bounds=(-0.1, None), method=lj.Quadrature())
    assert_allclose(quadrature.log_value, stats.norm.logsf(-0.1), atol=1e-12)
    # The limit of 1% lies at 2.326 standard deviations.
    assert not lj.integrate(norm.logpdf, 1.0, bounds=(-2.32, None)).ok
    assert lj.integrate(norm.logpdf, 1.0, bounds=(-2.33, None)).ok


def test_a_bound_that_intersects_the_rosenbrock_ridge():
    def log_rosenbrock(x):
        return -1e4 * (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2)

    result = lj.integrate(log_rosenbrock, np.array([-0.6, 0.9]), bounds=([-2, 0.2], [2, 2]))
    interior = lj.integrate(log_rosenbrock, np.array([0.1, 0.9]), bounds=([-2, 0.2], [2, 2]))
    # From x[0] < 0, the ridge x[1] = x[0]² leaves the box, so the local maximum is on the bound.
    assert_fails(result, Status.MODE_ON_BOUND)
    assert_allclose(interior.mode, [1, 1], atol=1e-9)


def test_start_on_a_bound_where_the_density_is_infinite():
    result = lj.integrate(
        lambda x: 30 * jnp.log(x) - x, 0.0, bounds=(0, None), method=lj.Quadrature(41)
    )
    assert_allclose(result.log_value, special.gammaln(31), atol=1e-7)


def test_correction_past_its_limit():
    result = lj.integrate(lambda x: -(x**2) / 2 - x**4 / 2, 0.3, method=lj.Laplace(correction=True))
    assert_fails(result, Status.CORRECTION_TOO_LARGE)
    assert_allclose(result.correction, -1.5)


def test_steps_and_nodes_outside_the_domain():
    def compute_value(a):
        result = lj.integrate(lambda x: a * jnp.log(x) - x, 200.0, method=lj.Quadrature(60))
        return result.log_value, result.mode

    (log_value, mode), gradient = jax.jit(jax.value_and_grad(compute_value, has_aux=True))(12.0)
    assert_allclose(mode, 12, rtol=1e-10)
    assert_allclose(log_value, special.gammaln(13), atol=1e-6)
    assert_allclose(gradient, special.digamma(13), atol=1e-6)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_units_and_offsets_do_not_change_the_result(method):
    def log_f(x, scale, offset):
        u = x / scale
        return (
            offset
            + 5 * u[0]
            - jnp.exp(u[0])
            - 2 * jnp.log1p((u[1] - u[0]) ** 2 / 4)
            - u[1] ** 2 / 8
        )

    start = np.array([-2.0, 6.0])
    baseline = lj.integrate(log_f, start, np.ones(2), 0.0, method=method)
    assert baseline.ok
    for scale, offset in [
        ([1e-8, 1e-8], 0.0),
        ([1e8, 1e8], 0.0),
        ([1e8, 1e-8], 1e6),
        ([1.0, 1], -1e6),
    ]:
        result = lj.integrate(log_f, start * scale, np.array(scale), offset, method=method)
        assert_allclose(
            result.log_value - offset - np.log(scale).sum(), baseline.log_value, atol=1e-8
        )
        assert_allclose(result.mode / np.array(scale), baseline.mode, atol=1e-8)


def test_large_ill_conditioned_gaussian():
    q = 200
    basis, eigenvalues = stats.ortho_group.rvs(q, random_state=0), np.logspace(-4, 4, q)
    precision, mean = basis * eigenvalues @ basis.T, np.linspace(-1, 1, q)
    result = lj.integrate(lambda x: -0.5 * (x - mean) @ precision @ (x - mean), np.zeros(q))
    assert_allclose(result.log_value, q * LOG_SQRT_2PI - np.log(eigenvalues).sum() / 2, atol=1e-7)


@pytest.mark.parametrize("start", [30.0, -1e4, 1e9])
def test_student_t_from_its_convex_tail(start):
    result = lj.integrate(lambda x: -2.5 * jnp.log1p((x - 1) ** 2 / 4), start)
    assert_allclose(result.log_value, LOG_SQRT_2PI - np.log(1.25) / 2, atol=1e-10)


@pytest.mark.parametrize("start", [-700.0, -30.0, 0.0, 300.0])
@pytest.mark.parametrize("count", [3.0, 1e9])
def test_steep_exponentials_and_large_counts(start, count):
    result = lj.integrate(lambda x, y: y * x - jnp.exp(x) - special.gammaln(count), start, count)
    assert_allclose(result.mode, np.log(count), rtol=1e-10)


def test_invalid_input_is_reported():
    with pytest.raises(ValueError, match=r"scalar.*shape \(3,\)"):
        lj.integrate(lambda x: -(x**2), np.zeros(3))
    with pytest.raises(TypeError, match="one number"):
        lj.integrate(lambda x: (x, x), 0.0)
    with pytest.raises(TypeError, match="must be a function"):
        lj.integrate(0.0, norm.logpdf)
    with pytest.raises(TypeError, match="method must be"):
        lj.integrate(norm.logpdf, 0.0, method=lj.Laplace)
    with pytest.raises(ValueError, match="empty"):
        lj.integrate(jnp.sum, np.zeros(0))
    with pytest.raises(ValueError, match="below its upper"):
        lj.integrate(norm.logpdf, 0.0, bounds=(1, -1))
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        lj.integrate(jnp.sum, np.zeros(2), bounds=(np.zeros(3), None))
    with pytest.raises(ValueError, match="nodes"):
        lj.Quadrature(0)
    with pytest.raises(ValueError, match="max_steps"):
        lj.Newton(max_steps=0)


def test_oversized_integrals_are_rejected_before_tracing():
    def raise_on_call(x):
        raise AssertionError

    with pytest.raises(ValueError, match=r"15\^20.*limit.*Laplace"):
        lj.integrate(raise_on_call, np.zeros(20), method=lj.Quadrature())
    with pytest.raises(ValueError, match=r"limit.*without the correction"):
        lj.integrate(raise_on_call, np.zeros(5000), method=lj.Laplace(correction=True))
