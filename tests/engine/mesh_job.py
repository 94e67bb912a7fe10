"""Run by test_mesh.py with the arguments `marginal`, `fit`, `factors` or `processes PORT RANK`."""

import re
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import laplace_jax as lj
from tests.support import poisson_model
from tests.support.logistic_model import MODEL, make_start, simulate

ROWS = poisson_model.FORMS["rows"]
PARAMS = np.array(poisson_model.PARAMS)
SIZES = [3, 1, 80, 3, 1, 3, 9, 1, 5, 2, 7]
WEIGHTS = np.array([1, 2, 1, 0, 1, 3, 1, 1, 0.5, 1, 1])
START = [0.0, 0.0, lj.positive(1.0)]


def assert_same(actual, expected, rtol=1e-9):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=rtol, atol=rtol), actual, expected)


def assert_same_fit(actual, expected):
    assert actual.converged
    assert actual.method == expected.method
    assert actual.rows == expected.rows
    fields = [(f.params, f.stderr, f.robust_stderr, f.log_likelihood) for f in (actual, expected)]
    assert_same(*fields, rtol=1e-4)


def compute_total_and_modes(model, params, data, **options):
    result = lj.marginal(model, params, data, **options)
    return result.total, result.mode


def check_marginal():
    mesh, data = jax.make_mesh((4,), ("devices",)), lj.group(poisson_model.simulate(SIZES), "g")
    gradient = jax.value_and_grad(compute_total_and_modes, 1, has_aux=True)
    options = {"weights": WEIGHTS, "method": lj.Importance(jax.random.key(0), 64)}
    assert_same(
        gradient(ROWS, PARAMS, data, mesh=mesh, **options), gradient(ROWS, PARAMS, data, **options)
    )
    expected = poisson_model.compute_expected(poisson_model.simulate(SIZES), PARAMS)[0]
    assert_same(lj.marginal(ROWS, PARAMS, data, mesh=mesh).log_value, expected)

    total = jax.jit(lambda p, data: lj.marginal(ROWS, p, data, mesh=mesh).total)
    text = total.lower(PARAMS, data).compile().as_text()
    assert re.findall(r" (all-[a-z-]+|collective-[a-z]+)\(", text) == ["all-reduce"]

    # Fewer clusters than devices, two axes, and arrays that the user has sharded already.
    params, square_mesh = (
        {"beta": np.array([0.1, 0.5, -0.2]), "sd": 0.8},
        jax.make_mesh((2, 2), ("a", "b")),
    )
    small_data, large_data = simulate(3, 4, 1.0), simulate(16, 4, 1.0)
    assert_same(
        compute_total_and_modes(MODEL, params, small_data, mesh=square_mesh),
        compute_total_and_modes(MODEL, params, small_data),
    )
    expected = gradient(MODEL, params, large_data)
    sharded = jax.device_put(large_data, NamedSharding(mesh, PartitionSpec("devices")))
    params = jax.device_put(params, NamedSharding(mesh, PartitionSpec()))
    assert_same(gradient(MODEL, params, sharded, mesh=mesh), expected)
    with jax.set_mesh(mesh):
        actual = jax.jit(lambda p, data: gradient(MODEL, p, data, mesh=mesh))(params, sharded)
        assert_same(gradient(MODEL, params, sharded, mesh=mesh), expected)
    assert_same(actual, expected)


def check_factors():
    mesh, rows = jax.make_mesh((4,), ("devices",)), np.arange(60)
    table = {
        "a": rows // 3,
        "b": rows % 5,
        "y": np.random.default_rng(0).poisson(1 + rows // 3 % 4 * (rows % 5)),
    }
    model = lj.Model.from_rows(
        lambda b, p, row: lj.families.Poisson(p[0] + b["a"] + b["b"]).log_prob(row["y"]),
        dict.fromkeys("ab", lambda b, p, _: lj.families.Gaussian(0.0, p[1]).log_prob(b)),
        dict.fromkeys("ab", 0.0),
    )
    data, gradient = (
        lj.group(table, ["a", "b"]),
        jax.value_and_grad(compute_total_and_modes, 1, has_aux=True),
    )
    assert_same(gradient(model, [0.5, 0.7], data, mesh=mesh), gradient(model, [0.5, 0.7], data))
    start = [lj.integrated(0.0), lj.positive(1.0)]
    fits = [lj.fit(model, start, data, lj.Laplace(), mesh=own) for own in (mesh, None)]
    assert_same(*[(fit.params, fit.stderr, fit.log_likelihood) for fit in fits], rtol=1e-6)


def check_fit():
    mesh, data = jax.make_mesh((4,), ("devices",)), lj.group(poisson_model.simulate(SIZES), "g")
    actual, expected = (lj.fit(ROWS, START, data, weights=WEIGHTS, mesh=m) for m in (mesh, None))
    assert_same_fit(actual, expected)
    assert_same(dict(actual.latents()), dict(expected.latents()), rtol=1e-4)
    data = simulate(40, 4, 1.0)
    sharded = jax.device_put(data, NamedSharding(mesh, PartitionSpec("devices")))
    with jax.set_mesh(mesh):
        actual = lj.fit(MODEL, make_start(), sharded, lj.Laplace(), mesh=mesh)
    assert_same_fit(actual, lj.fit(MODEL, make_start(), data, lj.Laplace()))


def check_processes(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh, table = jax.make_mesh((jax.device_count(),), ("devices",)), poisson_model.simulate(SIZES)
    is_local = (np.arange(len(SIZES)) < 4) == int(rank)
    local_data = lj.group(
        {name: column[is_local[table["g"]]] for name, column in table.items()}, "g"
    )
    global_data = lj.group(table, "g")

    gradient = jax.value_and_grad(compute_total_and_modes, 1, has_aux=True)
    (total, modes), expected_gradient = gradient(ROWS, PARAMS, global_data, weights=WEIGHTS)
    actual = gradient(ROWS, PARAMS, local_data, weights=WEIGHTS[is_local], mesh=mesh)
    assert_same(actual, ((total, modes[is_local]), expected_gradient))
    actual = lj.fit(ROWS, START, local_data, weights=WEIGHTS[is_local], mesh=mesh)
    assert_same_fit(actual, lj.fit(ROWS, START, global_data, weights=WEIGHTS))

    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(lambda p: lj.marginal(ROWS, p, local_data, mesh=mesh))(PARAMS)
    with pytest.raises(ValueError, match="same clusters"):
        lj.marginal(ROWS, PARAMS, global_data, mesh=mesh)
    categorical_data = lj.group({"g": [rank], "x": ["ab"[int(rank)]], "y": [1]}, "g")
    indexing_model = lj.Model.from_rows(
        lambda b, p, row: -((p[row["x"]] - b) ** 2), ROWS.log_f[1], 0.0
    )
    with pytest.raises(ValueError, match="categories"):
        lj.fit(indexing_model, np.ones(3), categorical_data, mesh=mesh)
    jax.distributed.shutdown()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1] == "processes" else 4)
    {
        "marginal": check_marginal,
        "fit": check_fit,
        "factors": check_factors,
        "processes": check_processes,
    }[sys.argv[1]](*sys.argv[2:])
    print("passed")
