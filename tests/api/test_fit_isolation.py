"""A fit owns its data, can be copied, and changes no global state."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import laplace_jax as lj
from laplace_jax.tracing.compilation import MAX_CACHED_PROGRAMS, TunedJit
from laplace_jax.tracing.device import get_thread_count

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(np.exp(1 + RNG.normal(size=(40, 1))), (40, 4)).astype(float)
TABLE = {"g": np.repeat([f"g{k}" for k in range(40)], 4), "y": COUNTS.ravel(), "x": RNG.random(160)}


def fit_counts(counts, offset, weights):
    model = lj.Model(
        lambda b, p, y: (
            lj.families.Poisson(p["mean"] + p["known"] + offset + b).log_prob(y).sum()
            + norm.logpdf(b, 0, p["sd"])
        ),
        0.0,
    )
    start = {"mean": 0.0, "sd": lj.positive(1.0), "known": lj.fixed(offset)}
    return lj.fit(model, start, counts, weights=weights)


def collect_inference(fit, name):
    derived = fit.delta(lambda b, _: b[0].sum(), latents="all")
    return np.r_[fit.profile(name).interval, derived, fit.table()["stderr"], fit.marginal.total]


def copy_aligned(array):
    """JAX shares the memory of a NumPy array only if it is aligned to 64 bytes."""
    storage = np.empty(array.size + 8)
    result = storage[-storage.ctypes.data % 64 // 8 :][: array.size].reshape(array.shape)
    result[...] = array
    return result


def test_a_fit_owns_its_inputs():
    inputs = COUNTS, np.zeros(4), np.ones(40)
    buffers = list(map(copy_aligned, inputs))
    fit = fit_counts(*buffers)
    for buffer in buffers:
        buffer += 1
    assert_allclose(collect_inference(fit, "mean"), collect_inference(fit_counts(*inputs), "mean"))


def test_a_later_change_to_a_closed_over_array_is_ignored_or_detected():
    offset, y = np.zeros(1), np.linspace(-2, 4, 20)
    model = lj.Model(
        lambda b, p, y: (norm.logpdf(y, p[0] + offset + b, p[1]) + norm.logpdf(b)).sum(), 0.0
    )
    fit = lj.fit(model, [lj.integrated(0.0), lj.positive(1.0)], y)
    baseline = lj.fit(model, [0.0, lj.positive(1.0)], y)
    offset += 5
    assert_allclose(fit.marginal.mode.mean(), 0, atol=1e-9)
    with pytest.raises(RuntimeError, match="close over changed"):
        copy.deepcopy(baseline).latents()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_fit_gives_the_same_inference(duplicate):
    fit = fit_counts(COUNTS, np.zeros(4), None)
    assert_allclose(
        collect_inference(duplicate(duplicate(fit)), "sd"), collect_inference(fit, "sd"), rtol=1e-6
    )
    with jax.enable_x64(False):
        formula = lj.glmm("y ~ x + (1 | g)", TABLE, "poisson")
        copied = duplicate(formula)
        assert_allclose(copied.predict(TABLE, stderr=True), formula.predict(stderr=True), rtol=1e-6)
        assert list(copied.latents()["g"]) == sorted(set(TABLE["g"]))
        assert str(copied) == str(formula)


def test_fits_by_different_methods_compare_with_x64_off():
    with jax.enable_x64(False):
        small = lj.glmm("y ~ (1 | g)", TABLE, "poisson", method=lj.Laplace())
        large = lj.glmm("y ~ x + (1 | g)", TABLE, "poisson", method=lj.Quadrature(15))
        refit = lj.glmm("y ~ (1 | g)", TABLE, "poisson", method=lj.Quadrature(15))
        actual = lj.compare(small, large)["log_likelihood"]
        total = lj.marginal(small.model, small.params, small.data).total
    assert_allclose(total, small.log_likelihood, rtol=1e-12)
    assert_allclose(actual, [refit.log_likelihood, large.log_likelihood], rtol=1e-9)


def test_overlapping_fits_modify_no_global_state(monkeypatch):
    def raise_on_call(*_, **__):
        raise AssertionError("a fit changed global state")

    filters = list(warnings.filters)
    monkeypatch.setattr(gc, "disable", raise_on_call)
    with ThreadPoolExecutor(3) as pool:
        fits = list(pool.map(lambda _: lj.glmm("y ~ x + (1 | g)", TABLE, "poisson"), range(6)))
    assert warnings.filters == filters
    assert len({fit.log_likelihood for fit in fits}) == 1
    with pytest.raises(UserWarning):
        warnings.warn("The suite turns this into an error.", stacklevel=1)


SCRIPT = """
import threading, jax, numpy as np, laplace_jax as lj

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
y = jax.device_put(np.linspace(0, 2, 40), jax.devices("cpu")[1])
model = lj.Model(lambda b, mean, y: -((y - mean - b) ** 2) - b**2, 0.0)

def run():
    threading.main_thread().join()
    fit = lj.fit(model, 0.0, y)
    print(f"{fit.params:.4f}", fit.marginal.mode.devices() == y.devices())

threading.Thread(target=run).start()
"""


def test_a_fit_outlives_the_main_thread_and_stays_on_its_device():
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300
    )
    assert process.stdout.split() == ["1.0000", "True"], process.stderr


def test_threads_follow_the_process_cpu_count(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 5, raising=False)
    with jax.default_device(jax.devices("cpu")[0]):
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        assert get_thread_count() == 5


def test_compiled_programs_are_released():
    jitted = TunedJit(jnp.sum)
    executable = weakref.ref(jitted.lower(1, np.ones(1), chunked=True).compile()._executable)
    assert executable() is not None
    for size in range(MAX_CACHED_PROGRAMS):
        jitted.lower(1, np.ones(size + 2), chunked=True)
    gc.collect()
    assert executable() is None


def test_memory_is_linear_in_the_parameters_of_an_optax_fit():
    model = lj.Model(lambda b, p, y: norm.logpdf(y, p.mean() + b) + norm.logpdf(b), 0.0)
    tracemalloc.start()
    with pytest.warns(lj.FitWarning, match="unchecked"):
        fit = lj.fit(model, np.zeros(15_000), np.ones(8), optimizer=optax.sgd(1.0), steps=2)
    assert np.isnan(fit.stderr).all()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100e6
    assert max(array.size for array in jax.live_arrays()) < 15_000**2


class Polynomial(eqx.Module):
    coefficient: jax.Array
    degree: int
    columns: np.ndarray


def test_integers_in_an_equinox_module_are_not_parameters():
    x = np.random.default_rng(0).normal(size=(30, 2))
    model = lj.Model(
        lambda b, p, x: (
            norm.logpdf(
                x[0], p["mean"] + b + p["f"].coefficient * x[p["f"].columns] ** p["f"].degree
            )
            + norm.logpdf(b)
        ),
        0.0,
    )
    fit = lj.fit(model, {"mean": 0, "f": Polynomial(jnp.zeros(()), 2, np.array(1))}, x)
    assert (fit.names, fit.params["f"].degree) == (["f.coefficient", "mean"], 2)
    assert_allclose(fit.table()["estimate"], np.polyfit(x[:, 1] ** 2, x[:, 0], 1), rtol=1e-5)
