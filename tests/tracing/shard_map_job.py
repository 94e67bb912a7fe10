"""Run by test_shard_map.py in a process of its own, since it needs four devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose

import laplace_jax as lj

SHAPES = np.array([3.0, 5.0, 8.0, 13.0])


def make_mesh():
    return jax.make_mesh((2, 2), ("data", "unused"), (jax.sharding.AxisType.Auto,) * 2)


def log_f(x, rate, shape):
    return jnp.sum(shape * x - rate * jnp.exp(x) - jax.nn.softplus(x * shape) / 9)


def integrate_arguments(rate, shapes):
    def integrate(shape):
        return lj.integrate(log_f, 0.0, rate, shape, solver=lj.Newton(restarts=1)).log_value

    return jax.vmap(integrate)(shapes).sum()


def integrate_closure(rate, shapes):
    def log_density(x):
        return log_f(x, rate, shapes[0]) + log_f(x[0], rate, shapes[1])

    return lj.integrate(log_density, np.zeros(5), method=lj.Laplace(correction=True)).log_value


def integrate_in_bounds(rate, shapes):
    method, bounds = lj.Quadrature(5), (0, None)
    return lj.integrate(log_f, 1.0, rate, shapes, method=method, bounds=bounds).log_value


def compute_marginal(rate, shapes):
    method = lj.Importance(jax.random.key(0), 16)
    return lj.marginal(lj.Model(log_f, 0.0), rate, shapes, method).total


def check_gradient(function):
    def compute_sharded(rate, shapes):
        return jax.shard_map(
            lambda rate, shapes: jax.lax.psum(function(rate, shapes), "data"),
            mesh=make_mesh(),
            in_specs=(PartitionSpec(), PartitionSpec("data")),
            out_specs=PartitionSpec(),
        )(rate, shapes)

    def compute_batched(rate, shapes):
        return jax.vmap(function, (None, 0))(rate, shapes.reshape(2, 2)).sum()

    actual, expected = (
        np.hstack(jax.tree.leaves(jax.jit(jax.value_and_grad(compute, (0, 1)))(1.5, SHAPES)))
        for compute in (compute_sharded, compute_batched)
    )
    assert_allclose(actual, expected, rtol=1e-9, equal_nan=False)


def check_eager_call():
    def integrate(shapes):
        return lj.integrate(lambda x: shapes[0] * x - jnp.exp(x), 0.0).mode[None]

    spec = PartitionSpec("data")
    modes = jax.shard_map(integrate, mesh=make_mesh(), in_specs=spec, out_specs=spec)(SHAPES)
    assert_allclose(modes, np.log(SHAPES[::2]))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    check_eager_call()
    for function in (integrate_arguments, integrate_closure, integrate_in_bounds, compute_marginal):
        check_gradient(function)
