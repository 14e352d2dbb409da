"""Work on several threads, and the bar that follows it."""

import io
import logging
import sys
import threading

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import torchwfa
from torchwfa import bars
from torchwfa.deadline import seconds_left, time_limit
from torchwfa.models.stochastic import StochasticWFA
from torchwfa.threads import all_of, serial_blas, side_by_side


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_tasks_run_at_once_under_the_callers_limits_and_keep_their_order(three_threads):
    together = threading.Barrier(3, timeout=60)

    def task(n):
        together.wait()
        return side_by_side(lambda m: n * m, [1, 10]), torch.is_grad_enabled(), seconds_left() < 1000

    with torch.no_grad(), time_limit(1000):
        assert side_by_side(task, range(6)) == [([n, 10 * n], False, True) for n in range(6)]


def test_a_fault_in_one_task_winds_up_the_others(three_threads):
    def patient():
        while seconds_left():
            pass

    with pytest.raises(ZeroDivisionError):
        all_of(patient, lambda: 1 / 0, patient)
    assert seconds_left() == np.inf


@pytest.mark.usefixtures("hasty")
def test_the_number_of_threads_changes_neither_the_agent_nor_its_estimate(three_threads):
    data = torchwfa.sample(torchwfa.tiger(), 30_000)
    shared = torchwfa.fit(data)
    torch.set_num_threads(1)
    alone = torchwfa.fit(data)
    assert torch.equal(shared._vectors, alone._vectors)
    assert shared.estimate.to_stored() == alone.estimate.to_stored()


def test_blas_gets_its_threads_back_from_the_last_to_leave():
    def counts():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before, first, second = counts(), serial_blas(), serial_blas()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert counts() <= {1}
        second.__exit__(None, None, None)
        assert counts() == before


@pytest.mark.parametrize("terminal", [True, False])
def test_bars_show_on_a_terminal_and_nowhere_else(terminal, monkeypatch, caplog):
    screen = io.StringIO()
    monkeypatch.setattr(screen, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(bars, "_DELAY", 0)
    monkeypatch.setattr(bars.multiprocessing.current_process(), "name", "MainProcess")
    with caplog.at_level(logging.INFO):
        torchwfa.fit(torchwfa.sample(torchwfa.tiger(), 3000), max_epochs=1)
        torchwfa.learn(torchwfa.tiger(), 2000)
    titles = "Choosing the states", "Fine-tuning", "Planning", "Estimating", "Learning"
    assert [f"\r{title} " in screen.getvalue() for title in titles] == [terminal] * len(titles)
    assert screen.getvalue().endswith("\r") if terminal else not screen.getvalue()
    assert "%" not in caplog.text
    assert not logging.getLogger("torchwfa").handlers


def test_threads_leave_the_callers_random_numbers_alone(three_threads):
    before = torch.get_rng_state()
    side_by_side(lambda _: StochasticWFA.blank([4], 256, torch.zeros(4, 2)), range(30))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_warning_names_the_callers_line():
    with pytest.warns(UserWarning, match="too small") as caught:
        torchwfa.fit(torchwfa.sample(torchwfa.tiger(), 50), estimate=False)
    assert caught[0].filename == __file__
