import pytest


@pytest.fixture(scope="module")
def new_store_url():
    """Gives the `store.url` of an empty store. tests/real runs the same tests with PostgreSQL's."""
    return lambda: None
