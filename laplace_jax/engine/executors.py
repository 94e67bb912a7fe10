"""Executors of `evaluate_likelihood` on threads, on a mesh and over processes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from laplace_jax.aliases import Array, PyTree
from laplace_jax.data.sharding import use_mesh
from laplace_jax.engine.evaluation import Executor
from laplace_jax.engine.partition import Partition
from laplace_jax.engine.problem import Problem
from laplace_jax.engine.processes import all_reduce_sum, fold_in_process_index
from laplace_jax.engine.threads import map_in_threads, run_in_thread
from laplace_jax.methods.method import Method
from laplace_jax.tracing.compilation import TunedJit
from laplace_jax.tracing.device import get_thread_count
from laplace_jax.tracing.shapes import ceil_divide, round_up_size


class ThreadExecutor(Executor):
    """Compiles the stages apart and at the same time, and runs partitions on all cores."""

    is_distributed = False
    _sharding: NamedSharding | None = None

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._programs: dict[Hashable, tuple[Future[jax.stages.Compiled], PyTree]] = {}

    def compile_stage(
        self, stage: Callable[..., PyTree], key: Hashable, work: float, *inputs: PyTree
    ) -> PyTree:
        """Start compiling in the background, unless that is done. Returns the results' types."""
        if (stage, key) not in self._programs:
            with use_mesh(self._problem.mesh):
                lowered = TunedJit(stage).lower(work, *inputs, chunked=self._problem.is_divisible)
            types = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding),
                lowered.out_info,
            )
            self._programs[stage, key] = run_in_thread(lowered.compile), types
        return self._programs[stage, key][1]

    def run_stage[Result](
        self, stage: Callable[..., Result], key: Hashable, *inputs: PyTree
    ) -> Result:
        return self._programs[stage, key][0].result()(*inputs)

    def map_jobs[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        # Each thread waits for its results, so that its programs run on a core of their own.
        return map_in_threads(lambda item: jax.block_until_ready(function(item)), items)

    def all_reduce_sum(self, parts: Sequence[Array]) -> np.ndarray:
        return np.sum(list(map(np.asarray, parts)), axis=0)

    def choose_partition_size(self, chunk_count: int, max_size: int) -> int:
        """In chunks. It is rounded, so that data of a similar size reuses the programs."""
        count = get_thread_count() * ceil_divide(chunk_count, get_thread_count() * max_size)
        return round_up_size(ceil_divide(chunk_count, count))

    def put_arrays[Tree](self, tree: Tree) -> Tree:
        """Move arrays whose leading axis is the chunk to the devices."""
        return jax.device_put(tree, self._sharding)

    def put_partition(self, partition: Partition) -> Partition:
        return jax.device_put(partition)

    def localize_method(self, method: Method) -> Method:
        return method


class MeshExecutor(ThreadExecutor):
    """Each bucket is one partition, whose chunks are sharded."""

    def __init__(self, problem: Problem, mesh: Mesh) -> None:
        super().__init__(problem)
        spec = PartitionSpec(mesh.axis_names) if problem.is_divisible else PartitionSpec()
        self._sharding, self._device_count = NamedSharding(mesh, spec), mesh.size

    def run_stage[Result](
        self, stage: Callable[..., Result], key: Hashable, *inputs: PyTree
    ) -> Result:
        result = super().run_stage(stage, key, *inputs)
        # XLA is free to shard what the next stage expects replicated.
        return result if self._problem.is_divisible else self.put_arrays(result)

    def choose_partition_size(self, chunk_count: int, max_size: int) -> int:
        return self._device_count * ceil_divide(chunk_count, self._device_count)

    def put_partition(self, partition: Partition) -> Partition:
        if not partition.chunks.is_divisible:
            return self.put_arrays(partition)
        members, data = self.put_arrays((partition.chunks.members, partition.chunks.data))
        return replace(partition, chunks=replace(partition.chunks, members=members, data=data))


class ProcessExecutor(MeshExecutor):
    """Each process holds its own integrals, and sums are exchanged on the host."""

    is_distributed = True

    def all_reduce_sum(self, parts: Sequence[Array]) -> np.ndarray:
        return all_reduce_sum(super().all_reduce_sum(parts))

    def localize_method(self, method: Method) -> Method:
        return fold_in_process_index(method)


def select_executor(problem: Problem, is_distributed: bool) -> ThreadExecutor:
    if problem.mesh is None:
        return ThreadExecutor(problem)
    return (ProcessExecutor if is_distributed else MeshExecutor)(problem, problem.mesh)
