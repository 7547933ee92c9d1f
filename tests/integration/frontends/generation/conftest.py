import pytest

from frontends.generation.text.model import TextModel
from ipc.settings.generation import LocalModel


@pytest.fixture(scope="session")
def model(model_dir):
    return TextModel(LocalModel(name="tiny", directory=str(model_dir), max_context=512))
