"""Choose the format of a Hessian from its pattern. No other module names a sparse format."""

from collections.abc import Mapping

import numpy as np

from laplace_jax.linalg.multilevel import MultilevelFormat
from laplace_jax.linalg.pattern import build_pattern
from laplace_jax.linalg.plan import plan_elimination
from laplace_jax.linalg.sparse import SparseFormat


def select_format(levels_by_name: Mapping[str, np.ndarray]) -> SparseFormat:
    """For cells with these levels, and one latent in each level. The indices must be concrete."""
    # Eliminating the factor with the most levels first causes the least fill-in.
    pattern = build_pattern(dict(sorted(levels_by_name.items(), key=lambda x: -int(x[1].max()))))
    return MultilevelFormat(plan_elimination(pattern), (1,) * len(pattern.names))
