import os
import shutil

import jax
import pytest
from hypothesis import settings

MAX_CACHE_BYTES = 2**30

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: (
        event.endswith("backend_compile_duration") and _compilations.append(event)
    )
)


def set_jax_option(name, value):
    """Set the option in this process and, through the environment, in its subprocesses."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def pytest_configure(config):
    """Share executables between workers, subprocesses and runs. `--cache-clear` deletes them.

    The cache key is a hash of the lowered program, the compiler options and the jaxlib version.
    """
    if jax.config.jax_compilation_cache_dir or not hasattr(config, "cache"):
        return
    cache_directory = config.cache.mkdir("xla")
    if sum(path.stat().st_size for path in cache_directory.iterdir()) > MAX_CACHE_BYTES:
        shutil.rmtree(cache_directory)
    set_jax_option("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
    set_jax_option("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _apply_compile_bound_marker(request):
    marker = request.node.get_closest_marker("compile_bound")
    set_jax_option("jax_disable_most_optimizations", marker is not None)
    yield
    set_jax_option("jax_disable_most_optimizations", False)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX compiles a program or loads it from disk."""
    _compilations.clear()
    return _compilations
