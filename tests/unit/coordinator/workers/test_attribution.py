"""Which failures count against a worker."""

import pytest

from coordinator.workers.attribution import EXCUSED_SECONDS, RETRY_SECONDS, SERVED_SECONDS, FailureAttribution


class Rig:
    def __init__(self):
        self.now, self.active, self.blamed = 100.0, set(), []
        self.attribution = FailureAttribution(self.active.__contains__, lambda worker, *_: self.blamed.append(worker))

    def fail(self, request, *workers):
        for worker in workers:
            self.attribution.failed(request, worker, 0, self.now)

    def wait(self, seconds):
        self.now += seconds + 0.001
        self.attribution.tick(self.now)


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    assert not rig.attribution.undecided


def test_a_request_that_fails_on_several_workers_counts_against_none(rig):
    rig.fail(1, "a")
    rig.active.add(1)
    rig.wait(SERVED_SECONDS / 2)
    rig.fail(1, "b")
    rig.active.clear()
    rig.wait(RETRY_SECONDS)
    assert rig.blamed == []


def test_a_request_that_another_worker_serves_counts_against_all_that_failed_it(rig):
    rig.fail(1, "a", "b")
    rig.attribution.blame_workers(1, rig.now)
    assert rig.blamed == ["a", "b"]


def test_a_retry_that_keeps_running_counts_as_served(rig):
    rig.fail(1, "a", "b")
    rig.active.add(1)
    rig.wait(SERVED_SECONDS)
    assert rig.blamed == ["a", "b"]


def test_a_failure_that_is_not_retried_counts(rig):
    rig.fail(1, "a")
    rig.wait(RETRY_SECONDS / 2)
    assert rig.blamed == []
    rig.wait(RETRY_SECONDS / 2)
    assert rig.blamed == ["a"]


def test_only_failures_since_a_workers_last_success_count(rig):
    rig.fail(1, "a")
    rig.fail(2, "b")
    rig.attribution.workers_succeeded(["a"])
    rig.fail(3, "a")
    rig.wait(RETRY_SECONDS)
    assert rig.blamed == ["b", "a"]


def test_soon_after_a_bad_request_only_a_served_retry_counts(rig):
    rig.fail(1, "a", "b")
    rig.fail(2, "a")
    rig.fail(3, "b")
    rig.fail(4, "c")
    rig.attribution.blame_workers(3, rig.now)
    rig.wait(RETRY_SECONDS)
    assert rig.blamed == ["b", "c"]
    rig.fail(5, "a")
    rig.wait(EXCUSED_SECONDS)
    assert rig.blamed == ["b", "c", "a"]
