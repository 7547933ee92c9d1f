import pytest

from frontends.generation.text.model import TextModel
from ipc.settings.generation import LocalModel
from tests.support.tool_models import FAMILIES, write_tool_model


@pytest.fixture(scope="session")
def model(model_dir):
    return TextModel(LocalModel(name="tiny", directory=str(model_dir), max_context=512))


@pytest.fixture(scope="session")
def tool_model_dirs(tmp_path_factory):
    return {family: write_tool_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="session")
def tool_models(tool_model_dirs):
    return {family: TextModel(LocalModel(name=family, directory=str(path))) for family, path in tool_model_dirs.items()}
