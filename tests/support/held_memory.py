"""What a fleet's frontends hold of their memory budgets."""

from tests.support.fleet import wait_until

# As a field of any request, it makes the body heavy enough to be read in a forked process.
PADDING = {"client_metadata": [[]] * 40_000}


def wait_until_nothing_is_held(fleet):
    """Call it after a module's tests, and it finds any path of theirs that does not give its claim back."""
    wait_until(lambda: fleet.metric("fleet_frontend_held_bytes") == 0, "every claim to be given back")
