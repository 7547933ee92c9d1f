import gc
import logging

import pytest


@pytest.fixture(autouse=True)
def no_logged_bug(caplog):
    """The proxy contains a bug's damage and logs it, so a test would otherwise pass in spite of one."""
    yield
    assert [record.exc_text for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def live_objects():
    """Turns the cycle collector off. The function that it gives lists the objects that were made since."""
    gc.freeze()
    gc.disable()
    yield gc.get_objects
    gc.enable()
    gc.unfreeze()
