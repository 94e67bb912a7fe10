"""Search with an optax optimiser on minibatches of clusters."""

from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import PyTree
from laplace_jax.data.factored import Factored
from laplace_jax.data.grouped import Grouped, split_randomly
from laplace_jax.engine.likelihood import Likelihood
from laplace_jax.optimization.objective import Objective
from laplace_jax.tracing.shapes import make_member_lookup

if TYPE_CHECKING:
    import optax

type Optimizer = optax.GradientTransformation
type _Batch = tuple[Likelihood, np.ndarray]


def run_optimizer(
    optimizer: Optimizer, steps: int, batch_size: int | None, key: jax.Array, objective: Objective
) -> np.ndarray:
    """The coordinates after `steps` updates. The loss is the mean over the clusters."""
    x = last_finite = objective.parameters.start
    state, update = optimizer.init(x), jax.jit(optimizer.update)
    format, count = objective.problem.format, objective.problem.count
    modes = format.split_vector(np.full(format.get_vector_shape(count), np.nan))
    lookups = [
        make_member_lookup(np.asarray(x)) for x in format.broadcast_to_levels(jnp.arange(count))
    ]
    for likelihood, indices in islice(_generate_batches(objective, batch_size, key), max(steps, 0)):
        format, levels = (
            likelihood.problem.format,
            [find_levels(indices) for find_levels in lookups],
        )
        start = np.asarray(
            format.join_vector([modes[f][:, index] for f, index in enumerate(levels)])
        )
        result = likelihood.evaluate(x, objective.method, False, likelihood.scatter_values(start))
        gradient = result.gradient + sum(penalty(x)[1] for penalty in objective.penalties)
        objective.progress.report_evaluation(result.total, objective.method)
        if not np.isfinite(result.total + gradient).all():
            x = (x + last_finite) / 2
            continue
        for f, part in enumerate(format.split_vector(result.modes)):
            modes[f][:, levels[f]] = part
        step, state = update(-gradient / objective.likelihood.total_weight, state, x)
        x, last_finite = x + np.asarray(step), x
    return x if objective(x).ok else last_finite


def _generate_batches(objective: Objective, size: int | None, key: jax.Array) -> Iterator[_Batch]:
    data, full = objective.data, objective.likelihood

    def bind_batch(batch: PyTree, indices: np.ndarray, scale: np.ndarray | float) -> _Batch:
        problem = objective.build_problem(batch, objective.method)
        return Likelihood(
            problem, scale * full.weights[indices], full.executor.is_distributed
        ), indices

    while True:
        key, epoch_key = jax.random.split(key)
        if size is None:
            yield full, np.arange(full.problem.count)
        elif isinstance(data, Grouped | Factored):
            yield from (bind_batch(*batch) for batch in data.batches(size, epoch_key))
        else:
            batches = split_randomly(full.problem.count, size, epoch_key)
            for indices in batches:
                yield bind_batch(jax.tree.map(itemgetter(indices), data), indices, len(batches))
