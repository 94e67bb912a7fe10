"""The accelerator code paths lower for CUDA, and give the CPU's results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import laplace_jax as lj
from laplace_jax.engine.build import build_single_problem
from laplace_jax.engine.evaluation import map_integrals
from laplace_jax.methods.outcome import apply_rule
from tests.support.poisson_model import PARAMS, ROWS, compute_expected, log_lik, log_prior, simulate

TABLE = simulate([3, 1, 40, 7]) | {"h": np.arange(51) % 3}
PREDICTION_MODEL = lj.Model.from_predictions(
    lambda b, p, row: (jnp.exp(p[0] + b @ jnp.cos(row["x"] * jnp.arange(6.0))), p[2]),
    lambda p, _: p[2],
    np.zeros(6, np.float32),
)
CROSSED = lj.Model.from_rows(
    lambda b, p, row: log_lik(b["g"] + b["h"], p, row),
    dict.fromkeys("gh", log_prior),
    dict.fromkeys("gh", 0.0),
)
CASES = {
    "Laplace": (ROWS, "g", lj.Laplace()),
    "correction": (ROWS, "g", lj.Laplace(correction=True)),
    "quadrature": (ROWS, "g", lj.Quadrature(9)),
    "importance": (ROWS, "g", lj.Importance(jax.random.key(0), 64)),
    "FO": (PREDICTION_MODEL, "g", lj.FO()),
    "FOCE": (PREDICTION_MODEL, "g", lj.FOCE()),
    "crossed": (CROSSED, ["g", "h"], lj.Laplace()),
}


@pytest.fixture(autouse=True, scope="module")
def _mock_gpu_backend():
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield


@pytest.mark.parametrize("case", CASES)
def test_lowers_for_cuda_with_no_host_callback_and_no_tf32(case):
    model, by, method = CASES[case]
    gradient = jax.jit(jax.grad(lambda p, data: lj.marginal(model, p, data, method).total))
    with jax.enable_x64(False):
        traced = gradient.trace(PARAMS.astype(np.float32), lj.group(TABLE, by))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search("callback|lapack|infeed|outfeed", text)
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products or model is ROWS
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


def test_values_and_a_fit_match_the_oracle():
    data, (laplace, exact, _) = lj.group(TABLE, "g"), compute_expected(TABLE)
    assert_allclose(lj.marginal(ROWS, PARAMS, data).log_value, laplace, atol=1e-9)
    assert_allclose(lj.marginal(ROWS, PARAMS, data, lj.Quadrature(41)).log_value, exact, atol=1e-8)
    fit = lj.fit(ROWS, [0.0, 0.0, lj.fixed(0.8)], data, lj.Laplace())
    assert fit.converged
    assert_allclose(fit.log_likelihood, compute_expected(TABLE, fit.params)[0].sum(), atol=1e-9)


MATRIX = np.eye(6, dtype=np.float32) + np.float32(0.1)


@jax.custom_jvp
def compute_exp_product(x):
    return jnp.exp(MATRIX @ x)


compute_exp_product.defjvp(
    lambda x, dx: (compute_exp_product(*x), compute_exp_product(*x) * (MATRIX @ dx[0]))
)


def apply_in_while_loop(b):
    def advance(state):
        return state[0] + 1, jnp.tanh(MATRIX @ state[1])

    return jax.lax.while_loop(lambda state: state[0] < 2, advance, (0, b))[1]


def apply_custom_vjp(b):
    product = jax.custom_vjp(lambda x: MATRIX @ x)
    product.defvjp(lambda x: (product(x), None), lambda _, dy: (dy @ MATRIX,))
    return jnp.sin(product(b))


def apply_linear_algebra(b):
    matrix = MATRIX + jnp.outer(b, b)
    return jnp.linalg.det(matrix) + jnp.linalg.solve(matrix, b) + jnp.linalg.eigh(matrix)[0]


TRANSFORMS = {
    "custom_jvp": compute_exp_product,
    "custom_jvp in scan": lambda b: jax.lax.fori_loop(
        0, 2, lambda _, x: compute_exp_product(-x), b
    ),
    "while_loop": apply_in_while_loop,
    "custom_vjp": apply_custom_vjp,
    "linear algebra": apply_linear_algebra,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_products_in_derivative_rules_have_the_highest_precision(name):
    model = lj.Model(lambda b, p, y: -TRANSFORMS[name](p * b).sum() - y * b @ b, np.zeros(6, "f"))
    gradient = jax.jit(jax.grad(lambda p: lj.marginal(model, p, np.ones(2, "f")).total))
    with jax.enable_x64(False):
        text = gradient.trace(MATRIX[0]).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products
    assert not [x for x in products if "precision = [HIGHEST, HIGHEST]" not in x]


def test_the_array_sizes_of_a_fits_quadrature_are_bounded_by_its_table():
    problem = build_single_problem(lambda x: -jnp.cosh(x), 1.0, (), None, lj.Laplace(), lj.Newton())

    def integrate(rule):
        outcome = map_integrals(
            problem, lambda batch, modes: apply_rule(rule, batch, modes.primary)
        )
        return outcome.estimate.log_value

    text = jax.jit(integrate).lower(lj.Quadrature(9).to_dynamic_rule()).as_text()
    # The table of a rule is padded to 1,000 nodes.
    assert max(map(int, re.findall(r"tensor<(?:\d+x)*?(\d{3,})x", text))) == 1000
