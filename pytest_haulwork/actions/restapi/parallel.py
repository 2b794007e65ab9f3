"""Several requests in flight, with results in their order."""

import contextvars
import threading
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_order(
    work: Callable[[Job], Result], jobs: Sequence[Job], threads: int, stopping: threading.Event
) -> Generator[Result, None, None]:
    if threads == 1:
        yield from map(work, jobs)
        return
    from concurrent.futures import ThreadPoolExecutor

    context = contextvars.copy_context()
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(lambda job: context.copy().run(work, job), jobs)
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
