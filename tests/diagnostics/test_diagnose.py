import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import laplace_jax as lj
from tests.support.poisson_model import PARAMS, ROWS, compute_expected, simulate
from tests.support.reference_models import ROOT

plt.switch_backend("agg")


def log_gamma_density(x, a):
    return (a * x - jnp.exp(x)).sum()


def has_reason(report, substring):
    return any(substring in reason for reason in report.reasons)


@pytest.mark.parametrize(
    ("q", "check"), [(1, "quadrature"), (3, "quadrature"), (6, "importance sampling")]
)
def test_diagnostics_and_reliability_for_gamma_functions(q, check):
    for a, reliable in [(1.5, False), (200.0, True)]:
        report = lj.diagnose(log_gamma_density, np.zeros(q), np.full(q, a))
        error = q * ((a - 0.5) * np.log(a) - a + np.log(2 * np.pi) / 2 - special.gammaln(a))
        assert report.reliable is reliable
        assert bool(report.reasons) is not reliable
        assert report.settled
        assert report.check == check
        assert abs(report.error - error) <= 2 * report.uncertainty + 1e-10 < 0.1 * abs(error) + 1e-3
        assert_allclose(report.eigenvalues, a)
        assert_allclose([report.third, report.fourth], [np.sqrt(q / a), -q / a])
        assert_allclose(report.correction, q / (12 * a))
        assert report.other_mode_share == 0
        assert ("Not reliable" in repr(report)) is not reliable


def test_reliability_refers_to_the_given_method():
    assert lj.diagnose(log_gamma_density, 0.0, 1.5, method=lj.Laplace(correction=True)).reliable


def test_a_secondary_mode_and_its_mass_are_found():
    def log_f(u):
        return norm.logpdf(u) + norm.logpdf(4, u**2, 0.5)

    report = lj.diagnose(log_f, 0.0)
    assert not report.reliable
    assert has_reason(report, "Another mode")
    assert_allclose(report.other_mode, -report.mode)
    assert_allclose(report.other_mode_share, 0.5, atol=1e-4)
    assert_allclose(report.reference, -3.558493977, atol=1e-4)


def log_mixture(x, weight, mean, sd):
    return jnp.logaddexp(
        jnp.log1p(-weight) + norm.logpdf(x), jnp.log(weight) + norm.logpdf(x, mean, sd)
    )


@pytest.mark.parametrize(("mean", "sd"), [(20.0, 1.0), (-60.0, 3.0), (15.0, 0.1), (5.0, 1.0)])
def test_distant_and_narrow_secondary_modes_are_found(mean, sd):
    report = lj.diagnose(log_mixture, 0.0, 0.3, mean, sd)
    assert not report.reliable
    assert_allclose([report.other_mode_share, report.reference], [0.3, 0], atol=2e-3)
    assert lj.diagnose(log_mixture, 0.0, 1e-4, mean, sd).reliable


def test_an_unconverged_reference_integral_is_reported():
    report = lj.diagnose(log_mixture, 0.0, 0.1, 0.0, 1000.0)
    assert not report.settled
    assert not report.reliable
    assert has_reason(report, "had not settled")


def test_an_integrand_that_diverges_in_the_tails_is_reported():
    assert has_reason(
        lj.diagnose(lambda x: -(x**2) / 2 + 1e-9 * x**8, 0.0), "without finding a mode"
    )


def test_bounds():
    def run_diagnosis(lower):
        return lj.diagnose(norm.logpdf, 1.0, 0.0, 2.0, bounds=(lower, 10.0))

    near_bound = run_diagnosis(-0.2)
    assert near_bound.interior
    assert near_bound.reasons == [lj.Status.MASS_OUTSIDE_BOUNDS.message]
    assert_allclose(near_bound.bound_distance, [[0.1], [5]])
    assert_allclose(near_bound.mass_outside, stats.norm.sf([0.1, 5]).sum())
    assert run_diagnosis(-7.0).reliable
    outside_bound = run_diagnosis(0.5)
    assert not outside_bound.interior
    assert outside_bound.reasons == [lj.Status.MODE_ON_BOUND.message]
    assert np.isnan(outside_bound.error)
    assert "on or beyond" in repr(outside_bound)


def test_near_singularity_does_not_depend_on_units():
    def run_diagnosis(decorrelation, units):
        precision = np.array([[1, 1 - decorrelation], [1 - decorrelation, 1]]) / np.outer(
            units, units
        )
        return lj.diagnose(lambda x: -x @ precision @ x / 2, np.zeros(2))

    for units in ([1, 1], [1e-7, 1e7]):
        assert run_diagnosis(0.5, units).reliable
        assert_allclose(run_diagnosis(0.5, units).independence, 0.5)
        assert has_reason(run_diagnosis(1e-11, units), "nearly singular")


def test_float32():
    reports = [lj.diagnose(log_gamma_density, np.float32(0), np.float32(a)) for a in (1.5, 50)]
    assert [report.reliable for report in reports] == [False, True]


def test_diagnose_under_jit_raises():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda a: lj.diagnose(log_gamma_density, 0.0, a).error)(2.0)


@pytest.mark.parametrize(("family", "q"), [("heavy_tailed", 2), ("two_moded", 5), ("bounded", 1)])
def test_reliability_on_random_integrands(family, q):
    calibration = runpy.run_path(str(ROOT / "benchmarks/calibration.py"))
    results = calibration["diagnose_cases"](calibration[f"draw_{family}"], q, range(25))
    errors, reliable = map(np.array, zip(*results, strict=True))
    assert (errors > 0.05).any()
    assert not reliable[errors > 0.05].any()
    assert reliable[errors < 0.005].mean() > 0.9


def test_clusters_are_ranked_and_named():
    table = simulate([1, 300, 2, 40, 1, 1, 5], seed=3)
    params = PARAMS * [1, 1, 3]
    laplace, exact, _ = compute_expected(table, params)
    labels = np.array([f"${k}_^$" for k in range(7)])
    report = ROWS.diagnose(params, lj.group(table | {"g": labels[table["g"]]}, "g"))
    assert_allclose(report.error, laplace - exact, rtol=0.02)
    assert_allclose(report.total_error, (laplace - exact).sum(), rtol=0.02)
    assert_array_equal(report.reliable, np.abs(laplace - exact) < 0.02)
    worst = labels[np.argsort(-np.abs(laplace - exact))]
    assert list(report.worst(3)) == list(worst[:3])
    assert report.reasons[0].startswith(f"Cluster {worst[0]}: The error")
    assert worst[0] in repr(report)

    figure = report.plot()
    figure.canvas.draw()
    plotted_points = np.concatenate([line.get_xydata() for line in figure.axes[0].lines[:2]])
    assert_allclose(np.sort(plotted_points[:, 1]), np.sort(np.abs(laplace - exact)), rtol=0.02)
    assert_array_equal(np.sort(plotted_points[:, 0]), [1, 1, 1, 2, 5, 40, 300])
    plt.close(figure)


def test_failed_clusters_come_first():
    model = lj.Model(lambda b, _, a: log_gamma_density(b, a), 0.0)
    report = model.diagnose(None, np.array([100.0, 1.0, np.nan]))
    assert_array_equal(report.reliable, [True, False, False])
    assert list(report.worst()) == [2, 1, 0]
    assert report.worst()[2] == [lj.Status.NONFINITE_START.message]


def test_slices_show_the_integrand_along_principal_directions():
    figure = lj.diagnose(log_gamma_density, np.zeros(3), np.array([2.0, 9, 30])).plot()
    for axes, a in zip(figure.axes, [2, 9, 30], strict=True):
        z, densities = axes.lines[0].get_data()
        exact = np.exp(a * (z / np.sqrt(a) - np.expm1(z / np.sqrt(a))))
        assert np.allclose(densities, exact) or np.allclose(densities, exact[::-1])
    plt.close(figure)


def test_error_orders_example():
    command = [sys.executable, ROOT / "examples/error_orders.py"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert_allclose(np.array(lines[7].split()[1:], float), [-1, -2], atol=0.1)
    per_cluster = [float(line.split()[-1]) for line in lines[-3:]]
    assert_allclose(per_cluster, per_cluster[-1], rtol=0.15)


def test_restarts_keep_the_mode_with_the_most_mass():
    def integrate_mixture(weight, mean, sd, restarts=8):
        return lj.integrate(log_mixture, 0.0, weight, mean, sd, solver=lj.Newton(restarts=restarts))

    assert_allclose(integrate_mixture(0.8, 25.0, 1.0, restarts=0).log_value, np.log(0.2))
    for weight, mean, sd in [(0.8, 25.0, 1.0), (0.7, -60.0, 5.0), (0.1, 20.0, 0.05)]:
        result = integrate_mixture(weight, mean, sd)
        assert_allclose(result.log_value, np.log(max(weight, 1 - weight)), atol=1e-9)
        assert_allclose(result.mode, mean * (weight > 0.5), atol=1e-9)
    assert_allclose(
        jax.grad(lambda weight: integrate_mixture(weight, 25.0, 1.0).log_value)(0.8), 1 / 0.8
    )


def test_restarts_recover_from_a_nonfinite_start_in_each_cluster():
    model = lj.Model(lambda b, _, a: a * jnp.log(b) - b, -1.0)
    a = np.array([3.0, 40.0])
    result = lj.marginal(model, None, a, solver=lj.Newton(restarts=4), start=np.array([-2.0, 30.0]))
    assert_allclose(result.mode, a)
