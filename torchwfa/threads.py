"""Work shared among as many threads as torch is allowed. Their number never changes a result."""

import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import torch
from threadpoolctl import threadpool_limits

from torchwfa.deadline import abandoned_on

T = TypeVar("T")
R = TypeVar("R")

_working: set[object] = set()  # a token for each helper
_waiting: set[object] = set()  # and for each thread that only waits for its helpers
_limit, _limited, _changing = ExitStack(), set[object](), threading.Lock()


@contextmanager
def serial_blas() -> Iterator[None]:
    """numpy's own threads gain little on thin matrices, and spin between calls on the cores that we need."""
    with _changing:
        if not _limited:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _limited.add(token := object())
    try:
        yield
    finally:
        with _changing:
            _limited.remove(token)
            if not _limited:
                _limit.close()


def side_by_side(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, with a helper on each idle core. Calls may nest. They must share no random generator."""
    queue, results = list(enumerate(items))[::-1], dict[int, R]()
    faults, failed, grad = list[BaseException](), threading.Event(), torch.is_grad_enabled()

    def work() -> None:
        with abandoned_on(failed), torch.set_grad_enabled(grad):
            while not failed.is_set():
                try:
                    number, item = queue.pop()
                except IndexError:
                    return
                try:
                    results[number] = function(item)
                except BaseException as fault:
                    faults.append(fault)
                    failed.set()

    def help_out(token: object) -> None:
        work()
        _working.discard(token)

    helpers = []
    for _ in range(min(len(queue) - 1, torch.get_num_threads() - 1 - len(_working) + len(_waiting))):
        _working.add(token := object())
        helpers.append(threading.Thread(target=contextvars.copy_context().run, args=(help_out, token)))
        helpers[-1].start()
    try:
        work()
        _waiting.add(failed)
        for helper in helpers:
            helper.join()
    finally:
        _waiting.discard(failed)
        failed.set()  # after an interrupt, the helpers wind up
    if faults:
        raise faults[0]
    return [results[number] for number in range(len(results))]


class lazy(Generic[R]):
    """`functools.cached_property`, without the one lock for all instances that it has in Python 3.11."""

    def __init__(self, compute: Callable[[Any], R]) -> None:
        self._compute = compute

    def __get__(self, instance: object, _: type) -> R:
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def all_of(*tasks: Callable[[], Any]) -> list[Any]:
    """What each gives."""
    return side_by_side(lambda task: task(), tasks)
