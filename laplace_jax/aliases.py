"""Type aliases for the pytrees, arrays and functions that users pass."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np

type PyTree = Any
"""A pytree whose structure only the user knows, such as parameters, latents or stacked data."""
type Array = jax.Array | np.ndarray
type ArrayModule = ModuleType
"""`numpy`, which runs on the host and compiles nothing, or `jax.numpy`."""
type UserFunction = Callable[..., PyTree]
