"""Lends a job the cores that no other job needs. Python's own work gains nothing from threads."""

import contextlib
import faulthandler
import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

# Enough to be worth a fork, and few enough that their results take little memory.
_ITEMS_PER_FORK = 8


class Fork(Generic[ResultT]):
    """Calls the function at once, in a copy of this process. Only its result comes back."""

    def __init__(self, function: Callable[[], ResultT]) -> None:
        self._answer, self._pid = tempfile.TemporaryFile(), -1  # noqa: SIM115
        sys.stdout.flush()
        # The system may refuse it.
        with contextlib.suppress(OSError):
            self._pid = os.fork()
        if not self._pid:
            try:
                # Its crash must not pass for its parent's.
                faulthandler.disable()
                with one_thread():
                    pickle.dump(function(), self._answer)
                    self._answer.flush()
                    os._exit(0)
            finally:
                os._exit(1)

    def result_or(self, instead: Callable[[], ResultT]) -> ResultT:
        """If the fork has failed, `instead` is called here, where its error is reported."""
        with self._answer:
            if self._pid < 0 or os.waitpid(self._pid, 0)[1]:
                return instead()
            self._answer.seek(0)
            result: ResultT = pickle.load(self._answer)
        return result


def begin(
    function: Callable[[], ResultT], processes: int, again: Callable[[], ResultT] | None = None
) -> Callable[[], ResultT]:
    """Calls the function, in a fork if there may be one. What it returns gives the result.

    If the fork fails, the function or else `again` is called here.
    """
    if processes > 1:
        return functools.cache(partial(Fork(function).result_or, again or function))
    result = function()
    return lambda: result


def map_in_forks(
    function: Callable[[ItemT], ResultT], items: Sequence[ItemT], processes: int
) -> Iterator[ResultT]:
    """In the items' order. This process is one of the `processes`."""
    if min(processes, len(items)) < 2:
        yield from map(function, items)
        return

    def do(share: Sequence[ItemT]) -> list[ResultT]:
        return [*map(function, share)]

    at_once = processes * _ITEMS_PER_FORK
    for start in range(0, len(items), at_once):
        batch = items[start : start + at_once]
        size = -(-len(batch) // processes)
        own, *others = (partial(do, batch[at : at + size]) for at in range(0, len(batch), size))
        with one_thread():
            forks = [*map(Fork, others)]
            results = own()
            for fork, share in zip(forks, others, strict=True):
                results += fork.result_or(share)
        yield from results


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """A fork would hang in the thread pool that its parent has used."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
