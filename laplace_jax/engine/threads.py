"""The threads on which a fit compiles and runs its programs.

Each call starts its own. A `ThreadPoolExecutor` refuses work once the main thread has returned,
which would abort a fit in any other thread.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from queue import SimpleQueue
from threading import Thread

import jax

from laplace_jax.tracing.device import get_thread_count


def run_in_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Start `function` with the caller's precision, default device and NumPy error state."""
    future: Future[Result] = Future()
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run() -> None:
        try:
            with jax.enable_x64(x64), jax.default_device(device):
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=copy_context().run, args=(run,), name="laplace_jax").start()
    return future


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """`map`, on all cores."""
    jobs = list(enumerate(items))
    worker_count = min(get_thread_count(), len(jobs))
    queue: SimpleQueue[tuple[int, Item] | None] = SimpleQueue()
    for job in [*jobs, *[None] * worker_count]:
        queue.put(job)

    def run_jobs() -> dict[int, Result]:
        return {index: function(item) for index, item in iter(queue.get, None)}

    workers = [run_in_thread(run_jobs) for _ in range(worker_count - 1)]
    results = run_jobs() if jobs else {}
    for worker in workers:
        results |= worker.result()
    return [results[index] for index, _ in jobs]
