import pytest

from frontends.proxy.request import Fault
from frontends.proxy.retry import Decision, FailedAttempt, RetryState
from frontends.proxy.retry_budget import RetryBudget


def retry_state():
    return RetryState(max_attempts=3, max_wait=30, budget=RetryBudget())


def failures_until_given_up(attempt_at):
    state = retry_state()
    decisions = (state.after_failure(attempt_at(count), Fault.BROKEN, now=100.0 * count) for count in range(1, 50))
    return next((count for count, decision in enumerate(decisions, 1) if decision is Decision.GIVE_UP), None)


def test_a_request_is_given_up_after_its_attempts():
    assert failures_until_given_up(lambda count: FailedAttempt("a", True)) == 3


def test_a_failure_costs_a_quarter_if_the_request_has_gained_tokens():
    assert failures_until_given_up(lambda count: FailedAttempt("a", True, output_tokens=count)) == 9


def test_a_minute_of_output_clears_earlier_failures():
    assert failures_until_given_up(lambda count: FailedAttempt("a", True, last_output_at=100.0 * count)) is None


def test_an_unreachable_worker_is_excluded_but_costs_no_attempt():
    state = retry_state()
    decisions = {state.after_failure(FailedAttempt(name, True), Fault.UNREACHABLE, 1) for name in "abcde"}
    assert decisions == {Decision.RETRY}
    assert state.excluded == tuple("abcde")


def test_slow_connection_failures_between_waits_count_as_waiting():
    state = retry_state()
    state.after_wait(0.5)
    for _ in range(6):
        assert state.after_no_worker() is Decision.WAIT
        state.after_failure(FailedAttempt("a", False, seconds=5), Fault.UNREACHABLE, 1)
    assert state.after_no_worker() is Decision.STOP


@pytest.mark.parametrize(
    ("status", "has_alternative", "decision"),
    [
        (500, True, Decision.RETRY),
        (429, True, Decision.RETRY),
        (500, False, Decision.STOP),
        (400, True, Decision.STOP),
        (501, True, Decision.STOP),
    ],
)
def test_an_error_reply_is_retried_only_if_another_worker_could_do_better(status, has_alternative, decision):
    assert retry_state().after_error(FailedAttempt("a", has_alternative), status, 1) is decision


def test_the_retry_budget_allows_a_floor_and_then_a_fifth_of_the_traffic():
    budget, retries = RetryBudget(), 0
    for number in range(1000):
        budget.requests += 1
        retries += budget.spend(now=1000 + number / 100)
    assert 200 < retries < 220
    assert sum(budget.spend(now=5000) for _ in range(100)) == 10
