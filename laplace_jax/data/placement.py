"""Let the inputs of a call decide its device and its precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

from laplace_jax.tracing.device import use_device_of


@contextmanager
def use_device_and_precision_of(inputs: object) -> Iterator[None]:
    """Work where the inputs are committed, and with x64 on if they hold 64-bit JAX arrays.

    `glmm` makes such arrays while x64 is off. NumPy arrays do not count: JAX converts them.
    """
    has_x64 = jax.enable_x64.value or any(
        isinstance(leaf, jax.Array) and leaf.dtype in (np.float64, np.int64)
        for leaf in jax.tree.leaves(inputs)
    )
    with use_device_of(inputs), jax.enable_x64(has_x64):
        yield
