"""Optimisation barriers change no value."""

import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from laplace_jax.tracing.schedule import evaluate_with_barriers


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0), st.integers(0)), max_size=40))
def test_scheduling_changes_no_value(steps):
    operations = [jnp.add, jnp.subtract, lambda a, b: jnp.sin(a) * b, lambda a, _: a * -0.5]
    operations.append(lambda a, b: b + a.sum(axis=0, keepdims=True))

    def function(x):
        values = [x, 2 * x]
        for kind, i, j in steps:
            values.append(operations[kind](values[i % len(values)], values[j % len(values)]))
        return [value.sum(axis=0) for value in values]

    x = np.random.default_rng(0).normal(size=(3, 4))
    assert_allclose(
        evaluate_with_barriers(function, jnp.asarray(x)), function(x), rtol=1e-12, atol=1e-12
    )
