import pytest

from tests.support.launcher_layouts import DEVICE_VARIABLES


@pytest.fixture(autouse=True)
def eight_devices(monkeypatch):
    for variable in DEVICE_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
