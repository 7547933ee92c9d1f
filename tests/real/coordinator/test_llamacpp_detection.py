"""What probing makes of a real llama.cpp server."""

import json

import pytest

from tests.integration.coordinator.test_inspection import inspect
from tests.support.llamacpp import MODEL, running_llama

pytestmark = pytest.mark.real


def test_llamacpp_is_recognised_and_keeps_its_extra_fields(tmp_path):
    with running_llama(tmp_path / "llama.log") as server:
        cards, description = inspect(server.url)
    assert description.complete and description.facts.name == "llamacpp" and description.facts.version
    assert json.loads(cards[MODEL])["meta"]["n_vocab"] > 0
