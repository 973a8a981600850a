import threading

import pytest

from streamcell.operators.learning.refit import Refit


def test_work_runs_beside_the_caller_who_waits_for_it():
    has_started = threading.Event()

    def work(job):
        has_started.set()
        return job["x"] + 1, threading.current_thread()

    refit = Refit(work, {"x": 1}, due=5)
    assert has_started.wait(60)
    value, thread = refit.result()
    assert value == 2
    assert thread is not threading.current_thread()


def test_a_job_does_not_wait_behind_other_keys():
    release = threading.Event()
    blockers = [Refit(lambda _: release.wait(60), {}, due=1) for _ in range(8)]
    try:
        assert Refit(lambda _: threading.current_thread(), {}, due=1).result() is threading.current_thread()
    finally:
        release.set()
    assert all(blocker.result() for blocker in blockers)


def test_a_stored_refit_runs_again():
    restored = Refit.restore(lambda job: job["x"] * 2, Refit(lambda _: None, {"x": 4}, due=9).state())
    assert (restored.due, restored.result()) == (9, 8)


def test_a_failure_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        Refit(lambda _: 1 / 0, {}, due=1).result()
