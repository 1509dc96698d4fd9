"""Work that is shared among forks gives what one process would."""

import os
import signal
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opgap.tasks.graphs import forks


@settings(max_examples=8)
@given(st.integers(0, 40), st.integers(1, 3))
def test_results_come_in_order_from_as_many_processes_as_are_allowed(count, processes):
    results = [*forks.map_in_forks(lambda it: (it, os.getpid()), range(count), processes)]
    assert [it for it, _ in results] == [*range(count)]
    assert ({pid for _, pid in results} - {os.getpid()} != set()) == (min(count, processes) > 1)


def test_the_share_of_a_fork_that_dies_is_done_here():
    here = os.getpid()

    def doubled(number):
        if os.getpid() != here:
            os.kill(os.getpid(), signal.SIGKILL)
        return 2 * number

    assert [*forks.map_in_forks(doubled, range(4), 2)] == [0, 2, 4, 6]


def test_a_fork_that_is_refused_costs_only_time(monkeypatch):
    monkeypatch.setattr(os, "fork", Mock(side_effect=BlockingIOError))
    assert [*forks.map_in_forks(abs, [-1, -2], 2)] == [1, 2]


def test_an_error_in_a_fork_is_raised_here():
    with pytest.raises(ZeroDivisionError):
        forks.begin(lambda: 1 / 0, 2)()


def test_a_fork_does_not_hang_in_the_threads_of_its_parent():
    square = torch.ones(512, 512)
    assert forks.begin(lambda: float((square @ square).sum()), 2)() == (square @ square).sum()
