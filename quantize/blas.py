"""Repeatable linear algebra: BLAS adds in another order, and so rounds, by its thread count."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The limit is the whole process's, so two threads must not set and restore it at once.
_LOCK = threading.RLock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    from threadpoolctl import threadpool_limits

    with _LOCK, threadpool_limits(1, "blas"):
        yield
