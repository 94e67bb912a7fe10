"""A concavity proof disables a fit's multistart search, so it must have no false positives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm

from laplace_jax.tracing.concavity import is_concave
from laplace_jax.tracing.program import trace_program

UNARY = [
    jnp.exp,
    jnp.negative,
    jnp.square,
    jnp.sin,
    jax.nn.softplus,
    lambda x: x * x,
    lambda x: -0.5 * x,
    lambda x: x / 3.0,
    lambda x: 2.0 / (5 + x),
    lambda x: x**3,
    lambda x: x[::-1],
    lambda x: (x @ x)[None] + 0 * x,
]
BINARY = [jnp.add, jnp.subtract, jnp.multiply]


def prove_concave(function):
    program, constants, _ = trace_program(function, np.zeros(2), np.zeros(2), lift_numbers=True)
    return is_concave(program, constants, [0])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, p: (p * b - jax.nn.softplus(p + b)).sum(), True),
        (lambda b, p: (p * b - jnp.exp(p @ b)).sum() + norm.logpdf(b, 0, p).sum(), True),
        (lambda b, p: multivariate_normal.logpdf(b, p, jnp.eye(2) + jnp.outer(p, p)), True),
        (lambda b, p: -(p * b**2).sum(), False),
        (lambda b, p: norm.logpdf(p, b**2).sum(), False),
        (lambda b, p: jnp.logaddexp(-(b**2), -((b - p) ** 2)).sum(), False),
        (lambda b, p: -jnp.exp(1j * b).real.sum(), False),
    ],
)
def test_usual_densities(function, expected):
    assert prove_concave(function) == expected


def test_no_generated_program_is_wrongly_proved_concave():
    proved_count = 0
    for seed in range(150):

        def function(b, p, seed=seed):
            rng, values = np.random.default_rng(seed), [p, b]
            for _ in range(4):
                other = values[rng.integers(len(values))]
                operation = rng.choice(UNARY + 2 * BINARY)
                values.append(operation(values[-1], *[other] * (operation in BINARY)))
            return -values[-1].sum()

        if prove_concave(function):
            proved_count += 1
            points = np.random.default_rng(0).uniform(-0.7, 0.7, (2, 30, 2))
            values = np.linalg.eigvalsh(jax.vmap(jax.hessian(function))(*points))
            assert values.max() <= 1e-9 * (1 + np.abs(values).max()), seed
    assert proved_count >= 15
