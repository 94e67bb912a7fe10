"""The sequence of ever finer rules that fits, expectations and diagnoses refine along."""

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.methods.importance import Importance
from laplace_jax.methods.method import Method
from laplace_jax.methods.quadrature import Grid, Quadrature, build_hermite_grid

_NODE_COUNTS = {
    1: (10, 24, 76, 200, 320),
    2: (6, 12, 26, 52, 104),
    3: (4, 8, 16, 26, 52),
    4: (4, 8, 12, 18),
}
"""By dimension. They are even: a node on the mode makes the value unbounded where the Hessian there
becomes singular, as Laplace's is, and a fit would converge to that pole."""
DRAW_COUNTS = (512, 4096, 32768, 262144)
"""For more dimensions."""
DEFAULT_LEVEL_COUNT = 4
"""Further levels serve only to check the others."""


def has_grid_sequence(dimension: int) -> bool:
    return dimension in _NODE_COUNTS


def get_method_sequence(dimension: int) -> list[Method]:
    """The correction is not among them, since it can be unbounded."""
    if has_grid_sequence(dimension):
        return list(map(Quadrature, _NODE_COUNTS[dimension][:DEFAULT_LEVEL_COUNT]))
    return [Importance(jax.random.key(count), count) for count in DRAW_COUNTS]


def list_alternating_counts(dimension: int) -> list[int]:
    """For a fixed integrand. By symmetry, two even rules would agree on a step near the mode."""
    return [count + level % 2 for level, count in enumerate(_NODE_COUNTS[dimension])]


def select_grid(dimension: int, level: jax.Array) -> Grid:
    """Of those counts, by a traced `level`."""
    counts = list_alternating_counts(dimension)
    rules = [np.pad(build_hermite_grid(n).rule, ((0, 0), (0, counts[-1] - n))) for n in counts]
    return Grid(jnp.asarray(np.stack(rules))[level], jnp.array(counts)[level])
