"""`jax.jit` with XLA options that depend on the size of the computation."""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps

import jax
import numpy as np
from jax.stages import Lowered, Wrapped

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.tracing.device import get_thread_count, is_cpu, use_device_of
from laplace_jax.tracing.rules import use_tracing_defaults

# In array elements per run. Below this, compiling takes longer than thousands of runs.
SMALL_WORK = 3e3
MAX_CACHED_PROGRAMS = 48
"""Each executable holds megabytes, and memory mappings of which Linux allows a process 65,530."""


def get_compiler_options(work: float, chunked: bool = True) -> dict[str, str | int]:
    """XLA options. They apply to a whole program, so a user's own `jit` keeps its defaults."""
    if not is_cpu():
        return {}
    options: dict[str, str | int] = {
        # These fusions are slow on short sums.
        "xla_cpu_experimental_ynn_fusion_type": "",
        # Each LLVM module has a fixed cost, and the default is 32.
        "xla_cpu_parallel_codegen_split_count": get_thread_count(),
    }
    if not chunked:
        # Each run maps its temporary arrays again, so large ones should share buffers.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if work <= SMALL_WORK:
        options["xla_backend_optimization_level"] = 0
    return options


class TunedJit:
    """`jax.jit`, with a bounded cache. Calls take the `work` of one run as their first argument."""

    def __init__(self, function: UserFunction, static_argnums: int | tuple[int, ...] = ()) -> None:
        self._function = function
        self._static_argnums = tuple(np.atleast_1d(static_argnums).tolist())

    def __call__(self, work: float, *arguments: PyTree) -> PyTree:
        with use_device_of(arguments):
            options = {} if is_transformed(arguments) else get_compiler_options(work)
            return self._get_jitted(options, arguments)(*arguments)

    def lower(self, work: float, *arguments: PyTree, chunked: bool) -> Lowered:
        return self._get_jitted(get_compiler_options(work, chunked), arguments).lower(*arguments)

    def _get_jitted(self, options: dict[str, str | int], arguments: tuple[PyTree, ...]) -> Wrapped:
        static = tuple(arguments[index] for index in self._static_argnums)
        traced = [x for index, x in enumerate(arguments) if index not in self._static_argnums]
        leaves, structure = jax.tree.flatten(traced)
        types = tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves)
        signature: tuple[object, ...] = static, structure, types
        return _make_jitted(self._function, self._static_argnums, tuple(options.items()), signature)


@lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _make_jitted(
    function: Callable[..., object],
    static_argnums: tuple[int, ...],
    compiler_options: tuple[tuple[str, object], ...],
    signature: Hashable,
) -> Wrapped:
    """JAX keeps a function's programs until it is deleted, so each `signature` has its own."""
    wrapper = wraps(function)(lambda *arguments: function(*arguments))
    return jax.jit(
        use_tracing_defaults()(wrapper),
        static_argnums=static_argnums,
        compiler_options=dict(compiler_options) or None,
    )


def is_transformed(arguments: PyTree) -> bool:
    """Whether a call on these arguments runs under `jit`, `grad`, `vmap` or the like."""
    return is_staged() or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))


def is_staged() -> bool:
    """Whether the caller is being compiled, which makes even a constant abstract."""
    return isinstance(jax.device_put(0), jax.core.Tracer)
