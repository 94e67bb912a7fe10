"""Common argument errors raise a `TypeError` that states the cause."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import laplace_jax as lj

Y = np.random.default_rng(0).normal(size=24)
TABLE = {"g": np.repeat(list("abcd"), 6), "arm": ["lo", "hi"] * 12, "y": Y}
DATA = lj.group(TABLE, "g")


def make_model(mean):
    return lj.Model.from_rows(
        lambda b, p, row: norm.logpdf(row["y"], mean(p, row) + b), lambda b, *_: norm.logpdf(b), 0.0
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lj.integrate(lambda x: -x if x > 0 else x, 1.0), "jnp.where"),
        (lambda: lj.integrate(lambda x: x - np.exp(x), 1.0), "jax.numpy"),
        (lambda: lj.fit(make_model(lambda p, _: p), DATA, 0.0), "model, params, data"),
        (lambda: lj.marginal(make_model(lambda p, _: p), lj.positive(1.0), DATA), "are for fit"),
        (
            lambda: lj.marginal(make_model(lambda p, _: p["m"]), 0.0, DATA),
            r"log_lik\(b, params, row",
        ),
        (lambda: lj.group("g", TABLE), "order of the arguments"),
        (lambda: lj.marginal(make_model(lambda p, _: p), 0.0, DATA, mesh=4), "jax.make_mesh"),
    ],
)
def test_invalid_arguments_raise_type_error(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_record_array_is_accepted_as_a_table():
    records = np.rec.fromarrays(list(TABLE.values()), names=list(TABLE))
    assert jnp.array_equal(lj.group(records, "g").table()[0]["y"], Y)
