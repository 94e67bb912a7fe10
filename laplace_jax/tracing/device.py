"""The current device, its working set size and its thread count."""

import os
from contextlib import AbstractContextManager, nullcontext

import jax
import numpy as np


def is_cpu() -> bool:
    """Whether `jax.default_device`, or the default backend if that is unset, is a CPU."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def use_device_of(inputs: object) -> AbstractContextManager[object]:
    """Make the default device the one to which arrays in the pytree `inputs` are committed."""
    for leaf in jax.tree.leaves(inputs):
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if is_concrete and leaf.committed and len(devices := leaf.devices()) == 1:
            return jax.default_device(*devices)
    return nullcontext()


def copy_arrays[Tree](tree: Tree) -> Tree:
    """The pytree with its arrays copied, since JAX may share a NumPy array's memory."""

    def copy_leaf(leaf: object) -> object:
        if isinstance(leaf, jax.Array):
            return jax.device_put(leaf, may_alias=False)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(copy_leaf, tree)


def get_working_set_size() -> int:
    """Elements per array: few enough for a CPU's cache, or enough to fill an accelerator."""
    return 6144 if is_cpu() else 2**22


def get_thread_count() -> int:
    """How many programs to run at once. Kernels that fit a CPU's cache use one core each."""
    count_cpus = getattr(os, "process_cpu_count", os.cpu_count)
    return min(count_cpus() or 1, 32) if is_cpu() else 1
